#pragma once

#include <array>
#include <cstdint>

namespace shardcheck::simd {

/// The doubles in the widest SIMD vector. Scratch rows are padded and aligned to this count.
constexpr int64_t max_simd_lanes = 8;

constexpr int64_t ceil_div(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

constexpr int64_t round_up_to_simd_width(int64_t count) {
  return ceil_div(count, max_simd_lanes) * max_simd_lanes;
}

/// A panel is a group of queries, one in each SIMD lane. Each query's softmax is then lane-wise,
/// and K and V need no transpose.
constexpr int64_t panel_width = 32;

/// A value for each query of a panel.
struct alignas(max_simd_lanes * sizeof(double)) PerQuery : std::array<double, panel_width> {};

/// [row_count, panel_width], of which the first `column_count`, a multiple of `max_simd_lanes`, are
/// in use. Rows are keys or channels.
struct Tile {
  double* data = nullptr;
  int64_t row_count = 0;
  int64_t column_count = 0;

  double* get_row(int64_t n) const { return data + n * panel_width; }
};

/// Row-major scratch memory, [rows, stride].
struct Matrix {
  double* data = nullptr;
  int64_t stride = 0;

  double* get_row(int64_t n) const { return data + n * stride; }
  Matrix slice_rows(int64_t n) const { return {get_row(n), stride}; }
};

}  // namespace shardcheck::simd
