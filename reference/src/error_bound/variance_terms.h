#pragma once

#include "error_bound/head_cache.h"
#include "error_bound/roundoff.h"

#include <cstdint>

namespace shardcheck::error_bound {

/// Tokens [first, first + count) of one head, which span one row or column of the score matrix.
struct TokenRange {
  const HeadTokens& tokens;
  int64_t first = 0;
  int64_t count = 0;

  auto operator()(const Array& values) const { return values.segment(first, count); }
  auto operator()(const Matrix& x) const { return x.middleRows(first, count); }
};

/// One row or column of the score matrix. Variances are absolute.
struct ScoreStats {
  /// -inf where masked.
  Array value;
  Array variance;
  /// The softcap's derivative, or 1.
  Array derivative;
  Array derivative_variance;
};

/// Computes the scores of token `index` of `source` against `range`. `bias` has ALiBi and masks.
ScoreStats compute_score_stats(const Problem& problem, const Roundoff& roundoff,
                               const HeadTokens& source, int64_t index, const TokenRange& range,
                               const Array& bias);

/// The weights of a sum, each with its error variance.
struct WeightStats {
  Array value;
  Array variance;
};

/// Computes the squared relative error of exp(s), given the `variance` of s.
Array compute_exp_variance(const Array& variance);

/// Returns the softmax weights `p` with their absolute variance, including underflow.
WeightStats make_softmax_weights(const Roundoff& roundoff, const Array& p,
                                 const Array& relative_variance);

/// Computes the weights of dQ and dK, scale * scores.derivative * P * (dP - delta), where
/// dP = dout.v and delta = dout.out. The caller adds the error of delta.
WeightStats compute_score_gradients(const Problem& problem, const Roundoff& roundoff,
                                    const ScoreStats& scores, const WeightStats& p, const Array& dp,
                                    const Array& dp_squared_l4, const Array& delta);

/// Returns the sink score of `head`, or -inf if there are no sinks.
double get_sink(const Problem& problem, int64_t head);

/// Returns the factor on the variance of delta in a row whose keys have total weight `key_weight`,
/// with the rest on the sink. Code that rescales its final output by `key_weight` rounds the delta
/// of the unscaled output, and then subtracts most of it.
double compute_sink_factor(double key_weight);

/// The statistics that determine the error of sum(weight * y). Every output row is such a sum.
struct SumStats {
  Vector total;
  /// The largest squared norm of the running sum, in any allowed summation order.
  double max_running_squared_norm = 0;
  /// The sum of the terms' squared norms.
  double term_squared_norms = 0;
  /// The variance propagated from the weights and from y.
  double input_variance = 0;
  /// The summed norms of the terms whose weights underflow, which are all lost together.
  double flushed_norm = 0;
  /// The squared sum accumulated in SIMD lanes that each take every second, fourth or eighth term.
  double alternating_squared_norm = 0;
  double term_count = 0;
  /// Each head of a GQA group may be rounded separately, which matters when the outputs underflow.
  double extra_head_count = 0;

  /// Adds the sum of another head of the GQA group.
  void add(const SumStats& other);
  /// Returns the squared magnitude that relative rounding errors multiply.
  double get_squared_magnitude() const { return max_running_squared_norm + term_squared_norms; }
  double compute_variance(const Roundoff& roundoff, double rounded_sum_count) const;
};

/// Computes the statistics of sum(weights * y). `y` is `range.tokens.qk` or `range.tokens.values`.
SumStats compute_weighted_sum(const Roundoff& roundoff, const WeightStats& weights,
                              const TokenRange& range, const VectorStats& y);

}  // namespace shardcheck::error_bound
