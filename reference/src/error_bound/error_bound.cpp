#include <shardcheck/internal/error_bound.h>

#include "common/check_argument.h"
#include "error_bound/head_cache.h"
#include "error_bound/key_variance.h"
#include "error_bound/query_variance.h"
#include "error_bound/roundoff.h"

#include <cmath>
#include <optional>
#include <utility>

namespace shardcheck {

using error_bound::square;

struct ErrorBound::State {
  int64_t count_keys(int64_t sequence, int64_t query) const {
    const KeyRange range = problem.key_range(sequence, query);
    return range.end - range.begin;
  }

  std::pair<int64_t, int64_t> get_kv_group(OutputKind kind, const ResultRow& row) const {
    const int64_t group_size = problem.get_shape().heads / problem.get_shape().kv_heads;
    return {row.sequence, is_kv_gradient(kind) ? row.head : row.head / group_size};
  }

  const Problem& problem;
  AttentionInputs inputs;
  AttentionResult reference;
  NumericsConfig numerics;
  error_bound::Roundoff roundoff{numerics, problem.get_shape()};
  /// Created on first use, since most outputs pass on the floor alone.
  std::optional<error_bound::HeadCache> head_cache;
  std::optional<error_bound::KeyVariance> key_variance;
};

ErrorBound::ErrorBound(const Problem& problem, AttentionInputs inputs, AttentionResult reference,
                       NumericsConfig numerics)
    : state_(std::make_unique<State>(problem, std::move(inputs), std::move(reference),
                                     std::move(numerics))) {}

ErrorBound::~ErrorBound() = default;

SigmaFloor ErrorBound::get_sigma_floor(OutputKind kind, int64_t sequence, int64_t token) const {
  const AttentionShape& shape = state_->problem.get_shape();
  const error_bound::Roundoff& roundoff = state_->roundoff;
  const int64_t token_count = is_kv_gradient(kind)
                                  ? state_->problem.get_q_layout().spans[sequence].length
                                  : state_->count_keys(sequence, token);
  const bool has_v_head_dim = kind == OutputKind::out || kind == OutputKind::dv;
  const double rounded_sum_count = roundoff.count_rounded_sums(kind, token_count);
  return {.relative = roundoff.get_sum_variance(rounded_sum_count, token_count) +
                      roundoff.get_merge_variance(0),
          // The variance of out has two merge terms: in the normalizer and in the running sum.
          .per_lse = kind == OutputKind::out ? 2 * roundoff.get_merge_variance(0) : 0,
          .absolute = roundoff.compute_underflow_variance(
              rounded_sum_count, has_v_head_dim ? shape.v_head_dim : shape.head_dim)};
}

double ErrorBound::get_lse_sigma_floor(int64_t sequence, int64_t token, double lse) const {
  const error_bound::Roundoff& roundoff = state_->roundoff;
  const int64_t key_count = state_->count_keys(sequence, token);
  // With a sink, the LSE gives no lower bound on the magnitude of the scores.
  const double lower_bound = state_->problem.get_options().sinks.defined()
                                 ? 0
                                 : error_bound::compute_score_lower_bound(lse, key_count);
  const double score_variance = (2 * roundoff.score + roundoff.dot) * square(lower_bound);
  return std::sqrt(score_variance + roundoff.accumulator * key_count / 4 +
                   roundoff.get_merge_variance(lse) + roundoff.fast_math);
}

double ErrorBound::compute_one_hot_sigma(OutputKind kind, int64_t sequence, int64_t token) const {
  const SigmaFloor lower_bound = get_sigma_floor(kind, sequence, token);
  const double key_count = state_->problem.get_kv_layout().spans[sequence].length;
  // The running sum and the squared terms are at most the output. Weights are >= 1 / key_count.
  return std::sqrt(2 * lower_bound.relative +
                   state_->roundoff.get_merge_variance(std::log(key_count + 1)) +
                   square(state_->roundoff.underflow * key_count) * 8);
}

double ErrorBound::compute_sigma(OutputKind kind, const ResultRow& row, EstimateLevel level) {
  State& state = *state_;
  detail::check_argument(kind < OutputKind::dq || state.inputs.dout.defined(),
                         "dout must be defined to bound a gradient, got an undefined tensor");
  if (!state.head_cache) {
    state.head_cache.emplace(state.problem, state.inputs, state.numerics, state.roundoff);
  }
  const auto [sequence, kv_head] = state.get_kv_group(kind, row);
  state.head_cache->select_kv_head(sequence, kv_head);
  if (is_kv_gradient(kind)) {
    if (!state.key_variance) {
      state.key_variance.emplace(state.problem, state.roundoff, *state.head_cache, state.reference);
    }
    return std::sqrt(state.key_variance->compute_variance(kind, row, level));
  }
  const error_bound::QueryVariance query(state.problem, state.roundoff, *state.head_cache, row);
  if (kind == OutputKind::out) {
    return std::sqrt(query.compute_out_variance());
  }
  return std::sqrt(kind == OutputKind::lse ? query.compute_lse_variance()
                                           : query.compute_dq_variance());
}

int64_t ErrorBound::get_cache_group(OutputKind kind, const ResultRow& row) const {
  if (error_bound::HeadCache::can_cache_all(state_->inputs)) {
    return 0;
  }
  const auto [sequence, kv_head] = state_->get_kv_group(kind, row);
  return sequence * state_->problem.get_shape().kv_heads + kv_head;
}

at::Tensor view_lse_as_bshd(const at::Tensor& lse) {
  return (lse.dim() == 2 ? lse.unsqueeze(0) : lse).transpose(1, 2).unsqueeze(3);
}

}  // namespace shardcheck
