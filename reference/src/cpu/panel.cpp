#include "cpu/panel.h"

#include <array>
#include <limits>

namespace shardcheck::cpu {
namespace {

using simd::panel_width;

/// Adds a score bias that is equal for all queries, such as that of a key mask.
void add_per_key_bias(const Problem& problem, const QuerySelection& queries, KeyRange keys,
                      const simd::Tile& scores) {
  std::array<double, keys_per_tile> bias{};
  problem.add_score_bias(queries.sequence, queries.input_rows.head,
                         queries.get_token_index(problem, 0), keys.begin,
                         std::span(bias).first(scores.row_count));
  for (int64_t key = 0; key < scores.row_count; ++key) {
    if (bias[key] != 0) {
      simd::PerQuery broadcast_bias;
      broadcast_bias.fill(bias[key]);
      simd::add_bias({scores.get_row(key), 1, scores.column_count}, broadcast_bias.data());
    }
  }
}

void add_per_query_bias(const Problem& problem, const QuerySelection& queries, KeyRange keys,
                        const simd::Tile& scores) {
  static_assert(keys_per_tile % simd::max_simd_lanes == 0);
  std::array<simd::PerQuery, keys_per_tile> by_key;
  for (int64_t first = 0; first < scores.column_count; first += simd::max_simd_lanes) {
    alignas(simd::PerQuery) std::array<double, simd::max_simd_lanes * keys_per_tile> by_query{};
    for (int64_t n = first; n < std::min(first + simd::max_simd_lanes, queries.input_rows.count);
         ++n) {
      problem.add_score_bias(
          queries.sequence, queries.input_rows.head, queries.get_token_index(problem, n),
          keys.begin, std::span(by_query).subspan((n - first) * keys_per_tile, scores.row_count));
    }
    simd::transpose_matrix({by_query.data(), keys_per_tile}, simd::max_simd_lanes,
                           simd::round_up_to_simd_width(scores.row_count),
                           {&by_key[0][first], panel_width});
  }
  simd::add_bias(scores, by_key[0].data());
}

/// Only keys outside `panel.key_intersection` need a comparison for each query.
void mask_outside_key_ranges(const Panel& panel, KeyRange keys, const simd::Tile& scores) {
  const int64_t shared_begin = std::clamp(panel.key_intersection.begin, keys.begin, keys.end);
  const int64_t shared_end = std::clamp(panel.key_intersection.end, shared_begin, keys.end);
  for (const KeyRange edge : {KeyRange{keys.begin, shared_begin}, {shared_end, keys.end}}) {
    if (count_keys(edge) > 0) {
      simd::mask_outside_range(
          {scores.get_row(edge.begin - keys.begin), count_keys(edge), scores.column_count},
          edge.begin, panel.begin, panel.end);
    }
  }
}

}  // namespace

void Panel::find_key_ranges(const Problem& problem) {
  column_count = simd::round_up_to_simd_width(queries.input_rows.count);
  key_union = {};
  key_intersection = {0, std::numeric_limits<int64_t>::max()};
  begin.fill(0);
  end.fill(0);
  for (int64_t n = 0; n < queries.input_rows.count; ++n) {
    const KeyRange range = queries.get_key_range(problem, n);
    begin[n] = static_cast<double>(range.begin);
    end[n] = static_cast<double>(range.end);
    key_union = merge_ranges(key_union, range);
    key_intersection = intersect_ranges(key_intersection, range);
  }
}

bool Panel::has_key_in_range(KeyRange keys) const {
  for (int64_t n = 0; count_keys(keys) > 0 && n < queries.input_rows.count; ++n) {
    if (begin[n] < static_cast<double>(keys.end) && end[n] > static_cast<double>(keys.begin)) {
      return true;
    }
  }
  return false;
}

void Panel::load_tile(const detail::StridedView& x, double scale, const OptionalRotation& rotation,
                      simd::Matrix rows, const simd::Tile& tile) const {
  simd::load_rows(x, queries.input_rows, scale, rows);
  apply_optional_rotation(rotation, queries.input_rows, detail::RotationDirection::forward, rows);
  std::fill(rows.get_row(queries.input_rows.count), rows.get_row(column_count), 0.0);
  simd::transpose_matrix(rows, column_count, simd::round_up_to_simd_width(tile.row_count),
                         {tile.data, panel_width});
}

void Panel::store_tile(const simd::Tile& tile, double scale, const OptionalRotation& rotation,
                       simd::Matrix rows, const detail::StridedView& x) const {
  simd::transpose_matrix({tile.data, panel_width}, simd::round_up_to_simd_width(tile.row_count),
                         column_count, rows);
  apply_optional_rotation(rotation, queries.input_rows, detail::RotationDirection::backward, rows);
  simd::store_rows(rows, scale, x, queries.output_rows);
}

simd::Tile Panel::compute_scores(const KernelContext& context, KeyRange keys, simd::Matrix k,
                                 double* dst, double* softcap_derivatives) const {
  const Problem& problem = context.problem;
  const simd::Tile scores = multiply_tile(k, q, {dst, count_keys(keys), column_count});
  if (const std::optional<double>& softcap = problem.get_options().softcap) {
    simd::apply_softcap(scores, *softcap, softcap_derivatives);
  }
  if (problem.has_per_query_score_bias()) {
    add_per_query_bias(problem, queries, keys, scores);
  } else if (problem.has_score_bias()) {
    add_per_key_bias(problem, queries, keys, scores);
  }
  mask_outside_key_ranges(*this, keys, scores);
  return scores;
}

simd::Tile multiply_tile(simd::Matrix x, const simd::Tile& y, const simd::Tile& dst,
                         std::span<const double> prefetch) {
  simd::run_gemm({.a = x.data,
                  .a_row_stride = x.stride,
                  .a_depth_stride = 1,
                  .b = {y.data, panel_width},
                  .c = {dst.data, panel_width},
                  .row_count = dst.row_count,
                  .column_count = dst.column_count,
                  .depth = y.row_count,
                  .prefetch = prefetch});
  return dst;
}

void accumulate_weighted_rows(simd::Matrix x, const simd::Tile& weights, const simd::Tile& dst,
                              simd::AccumulateMode accumulate_mode, const double* rescale,
                              std::span<const double> prefetch) {
  simd::run_gemm({.a = x.data,
                  .a_row_stride = 1,
                  .a_depth_stride = x.stride,
                  .b = {weights.data, panel_width},
                  .c = {dst.data, panel_width},
                  .row_count = dst.row_count,
                  .column_count = dst.column_count,
                  .depth = weights.row_count,
                  .accumulate_mode = accumulate_mode,
                  .rescale = rescale,
                  .prefetch = prefetch});
}

}  // namespace shardcheck::cpu
