#include "error_bound/key_variance.h"

#include "error_bound/query_variance.h"
#include "tensor/token_index.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardcheck::error_bound {
namespace {

bool contains_key(const KeyRange& range, int64_t key) {
  return range.begin <= key && key < range.end;
}

/// Returns the shortest range of queries that contains all queries that can attend to `key`.
TokenRange find_attending_queries(int64_t key, const HeadTokens& tokens,
                                  const std::vector<KeyRange>& ranges) {
  int64_t first = 0;
  int64_t end = std::ssize(ranges);
  while (first < end && !contains_key(ranges[first], key)) {
    ++first;
  }
  while (first < end && !contains_key(ranges[end - 1], key)) {
    --end;
  }
  return {tokens, first, end - first};
}

/// Returns the indices of the largest nonzero weights, at most 32.
std::vector<int64_t> find_largest_weights(const Array& weights) {
  constexpr int64_t max_count = 32;
  std::vector<int64_t> indices(weights.size());
  std::iota(indices.begin(), indices.end(), 0);
  const int64_t count = std::min<int64_t>(max_count, (weights > 0).count());
  std::ranges::partial_sort(indices, indices.begin() + count, {},
                            [&](int64_t n) { return std::pair(-weights[n], n); });
  indices.resize(count);
  return indices;
}

}  // namespace

KeyVariance::KeyVariance(const Problem& problem, const Roundoff& roundoff, HeadCache& head_cache,
                         const AttentionResult& reference)
    : problem_(problem),
      roundoff_(roundoff),
      head_cache_(head_cache),
      out_(as_bshd(reference.out, problem.get_options().layout)),
      lse_(view_lse_as_bshd(reference.lse)) {}

KeyVariance::QueryStats& KeyVariance::get_query_stats(int64_t sequence, int64_t head) {
  const auto [entry, is_new] = queries_.try_emplace({sequence, head});
  QueryStats& result = entry->second;
  if (!is_new) {
    return result;
  }
  const HeadTokens& tokens = head_cache_.get_nonzero_dout_queries(sequence, head);
  const SequenceSpan& span = problem_.get_q_layout().spans[sequence];
  const auto count = std::ssize(tokens.token_indices);
  const double sink = get_sink(problem_, head);
  result.lse = result.delta = result.normalizer_variance = result.delta_variance = Array(count);
  for (int64_t n = 0; n < count; ++n) {
    const KeyRange range = problem_.key_range(sequence, tokens.token_indices[n]);
    const int64_t key_count = range.end - range.begin;
    const auto out = get_row(out_, span.batch, span.start + tokens.token_indices[n], head);
    const double lse = get_row(lse_, span.batch, span.start + tokens.token_indices[n], head)[0];
    result.ranges.push_back(range);
    result.lse[n] = std::isfinite(lse) ? lse : 0;
    result.delta[n] = out.dot(tokens.values.x.row(n));
    const double merge_variance = roundoff_.get_merge_variance(result.lse[n]);
    const double scores_variance = (roundoff_.score + roundoff_.dot) *
                                   square(compute_score_lower_bound(result.lse[n], key_count));
    const double rounding =
        roundoff_.get_sum_variance(roundoff_.count_rounded_sums(OutputKind::out, key_count),
                                   key_count) +
        merge_variance;
    result.normalizer_variance[n] = scores_variance + merge_variance;
    result.delta_variance[n] =
        rounding * (tokens.values.squared_l4[n] * out.cwiseAbs2().norm() + square(result.delta[n]));
    // The LSE determines the keys' total weight only if that is well above its rounding error.
    result.delta_variance[n] *=
        compute_sink_factor(std::max(-std::expm1(sink - result.lse[n]), 1e-12));
  }
  return result;
}

const KeyVariance::QueryErrorTerms& KeyVariance::get_exact_terms(int64_t sequence, int64_t head,
                                                                 int64_t index) {
  const auto [entry, is_new] = get_query_stats(sequence, head).exact_terms.try_emplace(index);
  if (is_new) {
    const int64_t token = head_cache_.get_nonzero_dout_queries(sequence, head).token_indices[index];
    const QueryVariance row(problem_, roundoff_, head_cache_, {sequence, token, head});
    entry->second = {.normalizer = row.get_normalizer_variance(),
                     .delta = row.compute_delta_variance()};
  }
  return entry->second;
}

Array KeyVariance::compute_bias(const ResultRow& key, int64_t head, const TokenRange& query_range) {
  const std::vector<KeyRange>& ranges = get_query_stats(key.sequence, head).ranges;
  Array result = Array::Zero(query_range.count);
  for (int64_t n = 0; n < query_range.count; ++n) {
    if (!contains_key(ranges[query_range.first + n], key.token)) {
      result[n] = detail::masked_score;
    } else if (problem_.has_score_bias()) {
      problem_.add_score_bias(key.sequence, head,
                              query_range.tokens.token_indices[query_range.first + n], key.token,
                              {&result[n], 1});
    }
  }
  return result;
}

KeyVariance::HeadContribution KeyVariance::compute_head_contribution(
    OutputKind kind, const ResultRow& key, int64_t head, ErrorBound::EstimateLevel level) {
  const HeadTokens& keys = head_cache_.get_keys(key.sequence, key.head);
  const QueryStats& query_stats = get_query_stats(key.sequence, head);
  const TokenRange query_range = find_attending_queries(
      key.token, head_cache_.get_nonzero_dout_queries(key.sequence, head), query_stats.ranges);
  const ScoreStats scores = compute_score_stats(problem_, roundoff_, keys, key.token, query_range,
                                                compute_bias(key, head, query_range));
  const Array p =
      scores.value.isFinite().select((scores.value - query_range(query_stats.lse)).exp(), 0);

  Array normalizer_variance = query_range(query_stats.normalizer_variance);
  Array delta_variance = query_range(query_stats.delta_variance);
  if (level == ErrorBound::EstimateLevel::full) {
    for (const int64_t n : find_largest_weights(p)) {
      const QueryErrorTerms& terms = get_exact_terms(key.sequence, head, query_range.first + n);
      normalizer_variance[n] = std::max(normalizer_variance[n], terms.normalizer);
      delta_variance[n] = std::max(delta_variance[n], terms.delta);
    }
  }

  const Array relative_variance = compute_exp_variance(scores.variance);
  const WeightStats weights =
      make_softmax_weights(roundoff_, p, relative_variance + normalizer_variance);
  HeadContribution result = {.weight = p.sum(), .weighted_error = (p * relative_variance).sum()};
  const VectorStats& dout = query_range.tokens.values;
  if (kind == OutputKind::dv) {
    result.sum = compute_weighted_sum(roundoff_, weights, query_range, dout);
    return result;
  }
  const Array dp = query_range(dout.x) * keys.values.x.row(key.token).transpose();
  const Array dp_squared_l4 = keys.values.squared_l4[key.token] * query_range(dout.squared_l4);
  WeightStats dscores = compute_score_gradients(problem_, roundoff_, scores, weights, dp,
                                                dp_squared_l4, query_range(query_stats.delta));
  dscores.variance += (problem_.get_scale() * scores.derivative * p).square() * delta_variance;
  result.sum = compute_weighted_sum(roundoff_, dscores, query_range, query_range.tokens.qk);
  return result;
}

double KeyVariance::compute_variance(OutputKind kind, const ResultRow& row,
                                     ErrorBound::EstimateLevel level) {
  const int64_t group_size = problem_.get_shape().heads / problem_.get_shape().kv_heads;
  HeadContribution column;
  for (int64_t head = row.head * group_size; head < (row.head + 1) * group_size; ++head) {
    const HeadContribution contribution = compute_head_contribution(kind, row, head, level);
    column.sum.add(contribution.sum);
    column.weight += contribution.weight;
    column.weighted_error += contribution.weighted_error;
  }
  // The key's rounding error is the same in every score of the column.
  const double coherent_variance = column.weight > 0 ? column.weighted_error / column.weight : 0;
  const double rounded_sum_count =
      roundoff_.count_rounded_sums(kind, problem_.get_q_layout().spans[row.sequence].length);
  const double variance = column.sum.compute_variance(roundoff_, rounded_sum_count) +
                          coherent_variance * column.sum.total.squaredNorm();
  return kind == OutputKind::dk
             ? head_cache_.propagate_inverse_rope(variance, column.sum.total, kind, row)
             : variance;
}

}  // namespace shardcheck::error_bound
