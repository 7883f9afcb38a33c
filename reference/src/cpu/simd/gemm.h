#pragma once

#include "cpu/simd/tile.h"

#include <cstdint>
#include <span>

namespace shardcheck::simd {

/// How a GEMM combines A B with the previous values of C.
enum class AccumulateMode { overwrite, add, rescale_and_add };

/// C = A B, with A [row_count, depth], B [depth, column_count] and `column_count` a multiple of
/// `max_simd_lanes`.
struct GemmParams {
  /// A[i, n] is a[i * a_row_stride + n * a_depth_stride], so transposing A needs no copy.
  const double* a = nullptr;
  int64_t a_row_stride = 0;
  int64_t a_depth_stride = 0;
  Matrix b;
  Matrix c;
  int64_t row_count = 0;
  int64_t column_count = 0;
  int64_t depth = 0;
  AccumulateMode accumulate_mode = AccumulateMode::overwrite;
  /// For `AccumulateMode::rescale_and_add`: a factor for each column.
  const double* rescale = nullptr;
  /// Memory that a later step reads. The GEMM prefetches as much of it as its duration allows.
  std::span<const double> prefetch;
};

void run_gemm(const GemmParams& params);

}  // namespace shardcheck::simd
