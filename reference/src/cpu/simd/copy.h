#pragma once

#include "cpu/simd/tile.h"
#include "tensor/strided_view.h"

#include <cstdint>

// Copies between the caller's tensors and the kernel's scratch memory.
namespace shardcheck::simd {

/// A selection of rows of one head of a [batch, seq_len, heads, head_dim] tensor.
struct RowSelection {
  int64_t batch = 0;
  int64_t head = 0;
  int64_t count = 0;
  /// The rows are consecutive from `first`, unless `indices` lists them.
  int64_t first = 0;
  const int64_t* indices = nullptr;

  int64_t operator[](int64_t n) const { return indices != nullptr ? indices[n] : first + n; }

  RowSelection slice(int64_t start, int64_t size) const {
    return {batch, head, size, first + start, indices != nullptr ? indices + start : nullptr};
  }
};

/// Converts `rows` to fp64, scaled by `scale` and zero-padded. Returns whether all are finite.
bool load_rows(const detail::StridedView& src, const RowSelection& rows, double scale, Matrix dst);

/// Writes `src` times `scale` to `rows` of `dst`, which is fp64 with contiguous channels.
void store_rows(Matrix src, double scale, const detail::StridedView& dst, const RowSelection& rows);

/// Transposes `src` [row_count, column_count], both multiples of `max_simd_lanes`, into `dst`.
void transpose_matrix(Matrix src, int64_t row_count, int64_t column_count, Matrix dst);

}  // namespace shardcheck::simd
