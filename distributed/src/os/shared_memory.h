#pragma once

#include <cstddef>
#include <new>

namespace shardcheck::comm {

/// Anonymous memory that is shared with forked children and, through its file descriptor, with
/// spawned programs. It leaves no file to clean up.
class SharedMemory {
 public:
  explicit SharedMemory(size_t size);
  /// Maps `size` bytes of another process's memory from `descriptor`, then closes `descriptor`.
  SharedMemory(size_t size, int descriptor);
  ~SharedMemory();
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  void* data() const { return data_; }
  int get_descriptor() const { return descriptor_; }
  /// Closes the descriptor but keeps the mapping, to keep a large mesh under RLIMIT_NOFILE.
  void close_descriptor();

 private:
  size_t size_;
  int descriptor_;
  void* data_ = nullptr;
};

/// A T in shared memory. Its destructor is never called.
template <typename T>
class SharedObject : public SharedMemory {
 public:
  SharedObject() : SharedMemory(sizeof(T)) { new (data()) T; }
  explicit SharedObject(int descriptor) : SharedMemory(sizeof(T), descriptor) {}

  T* operator->() const { return static_cast<T*>(data()); }
  T& operator*() const { return *operator->(); }
};

}  // namespace shardcheck::comm
