#pragma once

#include "cpu/simd/tile.h"
#include "tensor/strided_view.h"

#include <cstdint>

namespace shardcheck::cpu {

/// Returns the stride of scratch rows with `channel_count` elements. An odd number of cache lines
/// distributes a column over all cache sets.
constexpr int64_t get_scratch_stride(int64_t channel_count) {
  return simd::round_up_to_simd_width(channel_count) | simd::max_simd_lanes;
}

/// Uninitialized memory that a thread retains between calls, since page faults on new memory cost
/// more than a small call.
struct ScratchBuffer {
  at::Tensor memory;
  double* data = nullptr;
  int64_t size = 0;
};

/// A bump allocator for `size` doubles of `buffer`. Allocations are valid for the arena's lifetime.
class ScratchArena {
 public:
  ScratchArena(ScratchBuffer& buffer, int64_t size) : buffer_(buffer) {
    if (size > buffer.size) {
      buffer = {};
      buffer.memory = detail::allocate_uninitialized({size});
      buffer.data = buffer.memory.mutable_data_ptr<double>();
      buffer.size = size;
    }
    next_ = buffer.data;
  }

  ScratchArena(const ScratchArena&) = delete;
  ScratchArena& operator=(const ScratchArena&) = delete;

  ~ScratchArena() {
    if (buffer_.size > max_retained_size) {
      buffer_ = {};
    }
  }

  simd::Matrix allocate_matrix(int64_t row_count, int64_t stride) {
    const simd::Matrix matrix{next_, stride};
    next_ += row_count * stride;
    return matrix;
  }

  simd::Tile allocate_tile(int64_t row_count, int64_t column_count) {
    return {allocate_matrix(simd::round_up_to_simd_width(row_count), simd::panel_width).data,
            row_count, column_count};
  }

 private:
  /// 32 MiB.
  static constexpr int64_t max_retained_size = int64_t{4} << 20;

  ScratchBuffer& buffer_;
  double* next_ = nullptr;
};

}  // namespace shardcheck::cpu
