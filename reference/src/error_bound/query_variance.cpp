#include "error_bound/query_variance.h"

#include "tensor/token_index.h"

#include <algorithm>
#include <cmath>

namespace shardcheck::error_bound {
namespace {

using detail::masked_score;

TokenRange get_unmasked_keys(const Problem& problem, HeadCache& head_cache, const ResultRow& row) {
  const AttentionShape& shape = problem.get_shape();
  const KeyRange range = problem.key_range(row.sequence, row.token);
  return {head_cache.get_keys(row.sequence, row.head / (shape.heads / shape.kv_heads)), range.begin,
          range.end - range.begin};
}

}  // namespace

QueryVariance::QueryVariance(const Problem& problem, const Roundoff& roundoff,
                             HeadCache& head_cache, const ResultRow& row)
    : problem_(problem),
      roundoff_(roundoff),
      head_cache_(head_cache),
      row_(row),
      query_(head_cache.get_query(row)),
      keys_(get_unmasked_keys(problem, head_cache, row)) {
  Array bias = Array::Zero(keys_.count);
  if (problem.has_score_bias()) {
    problem.add_score_bias(row.sequence, row.head, row.token, keys_.first,
                           {bias.data(), static_cast<size_t>(bias.size())});
  }
  scores_ = compute_score_stats(problem, roundoff, query_, 0, keys_, bias);

  const double sink = get_sink(problem, row.head);
  const double max_score =
      std::max(sink, keys_.count > 0 ? scores_.value.maxCoeff() : masked_score);
  Array p = Array::Zero(keys_.count);
  if (max_score > masked_score) {
    p = scores_.value.isFinite().select((scores_.value - max_score).exp(), 0);
    const double total = p.sum() + std::exp(sink - max_score);
    p /= total;
    lse_ = max_score + std::log(total);
  }
  if (sink > masked_score) {
    sink_variance_ = (roundoff.score + roundoff.accumulator) * square(std::exp(sink - lse_) * sink);
  }

  const Array relative_variance =
      compute_exp_variance(scores_.variance) + roundoff.get_merge_variance(lse_) / 2;
  p_ = make_softmax_weights(roundoff, p, relative_variance);
  key_weight_ = p.sum();
  coherent_variance_ = key_weight_ > 0 ? (p * relative_variance).sum() / key_weight_ : 0;
  normalizer_variance_ = (keys_(keys_.tokens.copy_counts) * p.square() * relative_variance).sum() +
                         sink_variance_ + roundoff.get_merge_variance(lse_);
}

double QueryVariance::count_rounded_sums(OutputKind kind) const {
  return roundoff_.count_rounded_sums(kind, keys_.count);
}

SumStats QueryVariance::compute_out_sum() const {
  return compute_weighted_sum(roundoff_, p_, keys_, keys_.tokens.values);
}

Array QueryVariance::compute_dp() const {
  return keys_(keys_.tokens.values.x) * query_.values.x.transpose();
}

double QueryVariance::compute_out_variance() const {
  const SumStats sum = compute_out_sum();
  // An error common to all scores cancels in the softmax, except relative to a sink.
  const double scaling = normalizer_variance_ + square(1 - key_weight_) * coherent_variance_;
  return sum.compute_variance(roundoff_, count_rounded_sums(OutputKind::out)) +
         scaling * sum.total.squaredNorm() +
         roundoff_.get_merge_variance(lse_) * sum.max_running_squared_norm;
}

double QueryVariance::compute_lse_variance() const {
  const auto copy_counts = keys_(keys_.tokens.copy_counts);
  const double score_variance = (p_.value * scores_.variance).sum();
  const double rounded_weights = roundoff_.compute * (copy_counts * p_.value.square()).sum();
  const double accumulation = roundoff_.accumulator * copy_counts.sum() / 4;
  return score_variance + sink_variance_ + rounded_weights + accumulation +
         roundoff_.get_merge_variance(lse_) + roundoff_.fast_math;
}

/// A softmax in the compute dtype sums the terms of delta after dividing them by the sum of its
/// exponentials, which is the reciprocal of the largest weight. In fp16 the terms then underflow.
double QueryVariance::compute_softmax_underflow(const Array& dp) const {
  if (roundoff_.score == 0 || key_weight_ == 0) {
    return 0;
  }
  const double threshold = roundoff_.underflow / p_.value.maxCoeff();
  const Array terms = p_.value * dp / key_weight_;
  return terms.abs().min(threshold).square().sum() +
         square((terms.abs() < threshold).select(terms, 0).sum());
}

double QueryVariance::compute_delta_variance() const {
  return compute_delta_variance(compute_dp());
}

double QueryVariance::compute_delta_variance(const Array& dp) const {
  const SumStats sum = compute_out_sum();
  const VectorStats& v = keys_.tokens.values;
  const auto copy_counts = keys_(keys_.tokens.copy_counts);
  const double delta = (p_.value * dp).sum();
  const double rounded_sum_count = count_rounded_sums(OutputKind::out);

  // The product with dout includes the rounding of each channel of out and of its partial sums.
  const double terms_squared_l4 = (copy_counts * p_.value.square() * keys_(v.squared_l4)).sum();
  const double overshoot = sum.max_running_squared_norm - sum.total.squaredNorm();
  const double overshoot_squared_l4 =
      sum.term_squared_norms > 0 ? overshoot * terms_squared_l4 / sum.term_squared_norms : 0;
  const double channel_terms =
      query_.values.squared_l4[0] *
      (sum.total.cwiseAbs2().norm() + terms_squared_l4 + overshoot_squared_l4);
  // Errors that scale all channels of out, or of one of its terms, by the same factor.
  const double scaling_terms = square(delta) + (copy_counts * (p_.value * dp).square()).sum();
  const double rounding = roundoff_.get_sum_variance(rounded_sum_count, sum.term_count) +
                          roundoff_.dot + roundoff_.get_merge_variance(lse_);

  const double weight_variance =
      (copy_counts * p_.variance * (dp - delta).square()).sum() + sink_variance_ * square(delta);
  const double underflow =
      query_.values.squared_norm[0] *
      (roundoff_.compute_underflow_variance(rounded_sum_count, 1) + square(sum.flushed_norm));
  // With a sink, autograd reaches the scores through both the keys' partial output and their LSE.
  // Those two contributions to delta cancel only to the extent that their weights agree.
  const double keys_lse = lse_ + std::log(std::max(key_weight_, 1e-100));
  const double path_mismatch = square((1 - key_weight_) * delta) *
                               (coherent_variance_ + roundoff_.get_merge_variance(keys_lse));
  return (rounding * (channel_terms + scaling_terms) + path_mismatch) *
             compute_sink_factor(key_weight_) +
         weight_variance + underflow + compute_softmax_underflow(dp);
}

double QueryVariance::compute_dq_variance() const {
  const VectorStats& k = keys_.tokens.qk;
  const Array dp = compute_dp();
  const Array dp_squared_l4 = query_.values.squared_l4[0] * keys_(keys_.tokens.values.squared_l4);
  const Array delta = Array::Constant(keys_.count, (p_.value * dp).sum());
  const WeightStats dscores =
      compute_score_gradients(problem_, roundoff_, scores_, p_, dp, dp_squared_l4, delta);
  const SumStats sum = compute_weighted_sum(roundoff_, dscores, keys_, k);

  // An error in delta shifts dQ along the mean key, even if the exact terms cancel.
  const WeightStats delta_weights = {.value = problem_.get_scale() * scores_.derivative * p_.value,
                                     .variance = Array::Zero(keys_.count)};
  const double delta_term =
      compute_delta_variance(dp) *
      compute_weighted_sum(roundoff_, delta_weights, keys_, k).get_squared_magnitude();
  const double variance = sum.compute_variance(roundoff_, count_rounded_sums(OutputKind::dq)) +
                          delta_term +
                          (normalizer_variance_ + coherent_variance_) * sum.total.squaredNorm();
  return head_cache_.propagate_inverse_rope(variance, sum.total, OutputKind::dq, row_);
}

}  // namespace shardcheck::error_bound
