#include "cpu/kv_loader.h"

#include "tensor/token_index.h"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace shardcheck::cpu {
namespace {

simd::RowSelection select_key_rows(const KernelContext& context, const KvHeadTask& task,
                                   KeyRange keys) {
  const SequenceSpan& sequence = context.problem.get_kv_layout().spans[task.sequence];
  return {sequence.batch, task.kv_head, keys.end - keys.begin, sequence.start + keys.begin};
}

/// The queries whose range contains `key` are consecutive, and include the query nearest to it.
bool is_attended_by_head(const Problem& problem, int64_t sequence, int64_t head, int64_t key) {
  const SequenceSpan& queries = problem.get_q_layout().spans[sequence];
  const auto is_in_range = [&](int64_t query) {
    const bool is_valid = query >= 0 && query < queries.length;
    const KeyRange range = is_valid ? problem.key_range(sequence, query) : KeyRange{};
    return key >= range.begin && key < range.end;
  };
  const int64_t aligned_query =
      key - detail::get_diagonal_offset(problem.get_options().mask, queries,
                                        problem.get_kv_layout().spans[sequence]);
  const int64_t nearest = std::min(std::max<int64_t>(aligned_query, 0), queries.length - 1);
  for (const int64_t step : {1, -1}) {
    for (int64_t query = nearest; is_in_range(query); query += step) {
      double bias = 0;
      problem.add_score_bias(sequence, head, query, key, {&bias, 1});
      const bool is_attended = bias != detail::masked_score;
      if (is_attended || !problem.has_per_query_score_bias()) {
        return is_attended;
      }
    }
  }
  return false;
}

bool is_key_attended(const KernelContext& context, const KvHeadTask& task, int64_t key) {
  const int64_t first_head = task.kv_head * context.get_group_size();
  return std::ranges::any_of(
      std::views::iota(first_head, first_head + context.get_group_size()),
      [&](int64_t head) { return is_attended_by_head(context.problem, task.sequence, head, key); });
}

/// Zeroes non-finite rows of `x` that no query attends to, since a weight of 0 would keep a NaN.
void zero_masked_nonfinite(const KernelContext& context, const KvHeadTask& task, KeyRange keys,
                           int64_t channel_count, simd::Matrix x) {
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    const std::span row(x.get_row(key - keys.begin), channel_count);
    const bool is_finite =
        std::ranges::all_of(row, [](double value) { return std::isfinite(value); });
    if (!is_finite && !is_key_attended(context, task, key)) {
      std::ranges::fill(row, 0.0);
    }
  }
}

}  // namespace

void load_keys(const KernelContext& context, const KvHeadTask& task, KeyRange keys, KvRows dst) {
  const simd::RowSelection rows = select_key_rows(context, task, keys);
  if (!simd::load_rows(context.inputs.k, rows, 1, dst.k)) {
    zero_masked_nonfinite(context, task, keys, context.get_head_dim(), dst.k);
  }
  if (!simd::load_rows(context.inputs.v, rows, 1, dst.v)) {
    zero_masked_nonfinite(context, task, keys, context.get_v_head_dim(), dst.v);
  }
  apply_optional_rotation(context.kv_rotation, rows, detail::RotationDirection::forward, dst.k);
}

void store_key_gradients(const KernelContext& context, const KvHeadTask& task, KeyRange keys) {
  const simd::RowSelection rows = select_key_rows(context, task, keys);
  const KvRows sums = task.gradients.slice_rows(keys.begin);
  apply_optional_rotation(context.kv_rotation, rows, detail::RotationDirection::backward, sums.k);
  simd::store_rows(sums.k, 1, context.outputs.dk, rows);
  simd::store_rows(sums.v, 1, context.outputs.dv, rows);
}

}  // namespace shardcheck::cpu
