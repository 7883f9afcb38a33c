#pragma once

#include "error_bound/head_cache.h"
#include "error_bound/roundoff.h"
#include "error_bound/variance_terms.h"

namespace shardcheck::error_bound {

/// Computes the variances of one query's out, LSE and dQ, and of the softmax normalizer and delta
/// that its backward pass uses.
class QueryVariance {
 public:
  QueryVariance(const Problem& problem, const Roundoff& roundoff, HeadCache& head_cache,
                const ResultRow& row);

  double compute_out_variance() const;
  double compute_lse_variance() const;
  double compute_dq_variance() const;

  /// Returns the squared relative error that the normalizer adds to all of the row's weights.
  double get_normalizer_variance() const { return normalizer_variance_; }
  /// Computes the variance of delta = dout.out.
  double compute_delta_variance() const;

 private:
  double count_rounded_sums(OutputKind kind) const;
  SumStats compute_out_sum() const;
  Array compute_dp() const;
  double compute_delta_variance(const Array& dp) const;
  double compute_softmax_underflow(const Array& dp) const;

  const Problem& problem_;
  const Roundoff& roundoff_;
  const HeadCache& head_cache_;
  ResultRow row_;
  HeadTokens query_;
  TokenRange keys_;
  ScoreStats scores_;
  WeightStats p_;
  double lse_ = 0;
  /// The total weight of the keys: 1, unless there is a sink or the query is fully masked.
  double key_weight_ = 0;
  /// The LSE's variance from rounding the sink.
  double sink_variance_ = 0;
  double normalizer_variance_ = 0;
  /// The squared relative error of the weights if their errors are fully correlated.
  double coherent_variance_ = 0;
};

}  // namespace shardcheck::error_bound
