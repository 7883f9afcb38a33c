#pragma once

#include "cpu/kernel_context.h"
#include "cpu/simd/copy.h"
#include "cpu/simd/gemm.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/tile.h"

#include <algorithm>
#include <cstdint>
#include <span>

namespace shardcheck::cpu {

inline int64_t count_keys(KeyRange keys) {
  return std::max<int64_t>(keys.end - keys.begin, 0);
}

inline KeyRange intersect_ranges(KeyRange a, KeyRange b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

/// Returns the smallest range that contains `a` and `b`.
inline KeyRange merge_ranges(KeyRange a, KeyRange b) {
  if (count_keys(a) == 0 || count_keys(b) == 0) {
    return count_keys(a) == 0 ? b : a;
  }
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

/// Queries of one head and sequence: their rows in Q and `dout`, and in the outputs.
struct QuerySelection {
  int64_t sequence = 0;
  simd::RowSelection input_rows;
  simd::RowSelection output_rows;

  QuerySelection slice(int64_t start, int64_t max_count) const {
    const int64_t count = std::min(max_count, input_rows.count - start);
    return {sequence, input_rows.slice(start, count), output_rows.slice(start, count)};
  }

  /// Returns the index of query `n` in its sequence.
  int64_t get_token_index(const Problem& problem, int64_t n) const {
    return input_rows[n] - problem.get_q_layout().spans[sequence].start;
  }

  KeyRange get_key_range(const Problem& problem, int64_t n) const {
    return problem.key_range(sequence, get_token_index(problem, n));
  }
};

/// Up to `panel_width` queries, with their key ranges and intermediate results.
struct Panel {
  QuerySelection queries;
  /// The query count, rounded up to the SIMD width.
  int64_t column_count;
  /// The union and the intersection of the queries' key ranges.
  KeyRange key_union;
  KeyRange key_intersection;
  simd::PerQuery begin;
  simd::PerQuery end;

  simd::OnlineSoftmaxState softmax;
  /// 1 / softmax.sum after the last tile, or 0 for a fully masked query.
  simd::PerQuery normalizer;
  /// Rotated and scaled: [head_dim, queries].
  simd::Tile q;
  /// [v_head_dim, queries].
  simd::Tile out;

  // The remaining members are for the backward pass.

  /// dot(dout, out), which the softmax gradient subtracts.
  simd::PerQuery delta;
  /// [queries, channels].
  simd::Matrix q_rows;
  simd::Matrix dout_rows;
  /// [channels, queries].
  simd::Tile dout;
  simd::Tile dq;

  void find_key_ranges(const Problem& problem);

  /// Returns whether any query's range contains one of `keys`. Selected queries may be far apart.
  bool has_key_in_range(KeyRange keys) const;

  /// Reads the queries' rows of `x` into `rows` and, transposed, into `tile`.
  void load_tile(const detail::StridedView& x, double scale, const OptionalRotation& rotation,
                 simd::Matrix rows, const simd::Tile& tile) const;

  /// Writes `tile` to the queries' rows of `x`, with `rows` as a staging buffer.
  void store_tile(const simd::Tile& tile, double scale, const OptionalRotation& rotation,
                  simd::Matrix rows, const detail::StridedView& x) const;

  /// Computes the scores [keys, queries] in `dst`, from the rows `k` of `keys`. Writes the
  /// softcap's derivative to `softcap_derivatives` unless that is null.
  simd::Tile compute_scores(const KernelContext& context, KeyRange keys, simd::Matrix k,
                            double* dst, double* softcap_derivatives = nullptr) const;
};

/// Computes and returns dst = x y, for `x` [dst.row_count, y.row_count].
simd::Tile multiply_tile(simd::Matrix x, const simd::Tile& y, const simd::Tile& dst,
                         std::span<const double> prefetch = {});

/// Accumulates x^T weights into `dst`, for `x` [keys, channels] and `weights` [keys, queries].
void accumulate_weighted_rows(simd::Matrix x, const simd::Tile& weights, const simd::Tile& dst,
                              simd::AccumulateMode accumulate_mode, const double* rescale,
                              std::span<const double> prefetch);

}  // namespace shardcheck::cpu
