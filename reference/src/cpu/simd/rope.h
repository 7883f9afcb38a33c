#pragma once

#include "cpu/simd/tile.h"

#include <cstdint>

// RoPE. A table has a row for each token: its cosines, then its sines. No alignment is required.
namespace shardcheck::simd {

struct RopeParams {
  bool interleaved = false;
  int64_t pair_count = 0;
  int64_t axis_count = 1;
  /// [axis_count, pair_count rounded up to the SIMD width]: a pair's frequency on its axis, else 0.
  const double* frequencies = nullptr;
  /// Factors on the cosines and the sines.
  double cos_factor = 1;
  double sin_factor = 1;

  /// Returns the offset of the sines in a table row. Interleaved pairs have an entry per channel.
  int64_t get_sine_offset() const {
    return (interleaved ? 2 : 1) * round_up_to_simd_width(pair_count);
  }
  int64_t get_table_stride() const { return 2 * get_sine_offset(); }
};

/// Fills `table` for `positions` [token_count, axis_count].
void fill_cos_sin_table(const RopeParams& params, const int64_t* positions, int64_t token_count,
                        double* table);

/// [tokens, heads, channels], with contiguous channels.
struct HeadsView {
  double* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  double* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
};

/// Writes only the rotated channels of `dst`. `src` and `dst` may alias.
void apply_rotation(const RopeParams& params, const double* table, int64_t token_count,
                    int64_t heads, HeadsView src, HeadsView dst);

}  // namespace shardcheck::simd
