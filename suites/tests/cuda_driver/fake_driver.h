#pragma once

#include <cstdint>
#include <vector>

// A fake CUDA driver with two GPUs, of compute capability 8.6 and 7.5, backed by host memory.
namespace fake_driver {

/// Converts between a host address and a device address, which faults if the host dereferences it.
template <typename T>
T* toggle_address_space(T* address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) ^ (uintptr_t{1} << 62));
}

struct CopyRecord {
  int device = 0;
  void* stream = nullptr;
  bool operator==(const CopyRecord&) const = default;
};

void set_initialized(bool initialized);
/// Returns the copies that this thread has completed since the previous call.
std::vector<CopyRecord> take_copies();

}  // namespace fake_driver
