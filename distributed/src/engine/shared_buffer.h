#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <span>

namespace shardcheck::comm {

/// A reference-counted byte buffer that is written once. Copies and slices share its memory.
class SharedBuffer {
 public:
  SharedBuffer() = default;
  /// Allocates `size` uninitialized bytes.
  explicit SharedBuffer(size_t size)
      : owner_(size == 0 ? nullptr : std::make_shared_for_overwrite<std::byte[]>(size)),
        view_(owner_.get(), size) {}

  std::byte* data() const { return view_.data(); }
  size_t size() const { return view_.size(); }

  SharedBuffer slice(size_t offset, size_t size) const {
    SharedBuffer result = *this;
    result.view_ = view_.subspan(offset, size);
    return result;
  }

 private:
  std::shared_ptr<std::byte[]> owner_;
  std::span<std::byte> view_;
};

/// Copies `size` bytes like memcpy, but accepts null pointers if `size` is 0.
inline void copy_bytes(void* destination, const void* source, size_t size) {
  if (size > 0) {
    std::memcpy(destination, source, size);
  }
}

}  // namespace shardcheck::comm
