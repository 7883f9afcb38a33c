#include "error_bound/variance_terms.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

namespace shardcheck::error_bound {
namespace {

void apply_softcap(double cap, const Roundoff& roundoff, ScoreStats& scores) {
  const Array tanh = (scores.value / cap).tanh();
  scores.derivative = 1 - tanh.square();
  const Array tanh_variance = scores.derivative.square() * scores.variance / square(cap) +
                              (2 * roundoff.score + roundoff.tanh) * tanh.square();
  scores.value = cap * tanh;
  scores.variance = square(cap) * tanh_variance;
  scores.derivative_variance = 4 * tanh.square() * tanh_variance;
}

void apply_bias(const Array& bias, const Roundoff& roundoff, ScoreStats& scores) {
  scores.value += bias;
  // Both the bias and its sum with the score are rounded.
  const Array rounding =
      (roundoff.score + 2 * roundoff.accumulator) * (bias.square() + scores.value.square());
  scores.variance += (bias.isFinite() && bias != 0).select(rounding, 0);
}

/// Sums the terms in `order`, and records the largest squared norm of the running sum.
void accumulate_terms(const auto& order, const Array& weights, const TokenRange& range,
                      const Matrix& y, SumStats& sum) {
  constexpr int64_t max_norm_samples = 64;
  const int64_t stride = range.count / max_norm_samples + 1;
  const double negligible_weight = range.count > 0 ? 1e-20 * weights.abs().maxCoeff() : 0;
  sum.total = Vector::Zero(y.cols());
  int64_t terms_until_sample = stride;
  for (const int64_t index : order) {
    const int64_t term = index - range.first;
    if (term < 0 || term >= range.count || std::abs(weights[term]) <= negligible_weight) {
      continue;
    }
    sum.total += weights[term] * y.row(index);
    if (--terms_until_sample == 0) {
      sum.max_running_squared_norm =
          std::max(sum.max_running_squared_norm, sum.total.squaredNorm());
      terms_until_sample = stride;
    }
  }
  sum.max_running_squared_norm = std::max(sum.max_running_squared_norm, sum.total.squaredNorm());
}

/// Computes the squared norm of the sum of the even terms minus the sum of the odd terms.
double compute_alternating_norm(const Array& weights, const TokenRange& range, const Matrix& y) {
  Eigen::VectorXd signed_weights = weights;
  signed_weights(Eigen::seq(1, Eigen::placeholders::last, 2)) *= -1;
  return (signed_weights.transpose() * range(y)).squaredNorm();
}

}  // namespace

ScoreStats compute_score_stats(const Problem& problem, const Roundoff& roundoff,
                               const HeadTokens& source, int64_t index, const TokenRange& range,
                               const Array& bias) {
  const VectorStats& x = source.qk;
  const VectorStats& y = range.tokens.qk;
  ScoreStats scores = {
      .value = problem.get_scale() * (range(y.x) * x.x.row(index).transpose()).array(),
      .derivative = Array::Ones(range.count),
      .derivative_variance = Array::Zero(range.count)};
  // The score is rounded before and after scaling. Per-channel errors remain even if the channels
  // cancel. At small angles, RoPE's amplitude has the same rounding error in every channel of Q and
  // K, which is equivalent to rounding the score.
  const auto& rope = problem.get_options().rope;
  const double amplitude = rope && compute_rope_amplitude(*rope) != 1 ? roundoff.compute : 0;
  const auto rounding_term =
      (2 * std::max(roundoff.score, amplitude) + roundoff.dot) * scores.value.square();
  const auto channel_terms =
      (x.error_squared_l4[index] + roundoff.dot * x.squared_l4[index]) * range(y.squared_l4) +
      x.squared_l4[index] * range(y.error_squared_l4);
  scores.variance = rounding_term + square(problem.get_scale()) * channel_terms;
  if (const auto& cap = problem.get_options().softcap) {
    apply_softcap(*cap, roundoff, scores);
  }
  apply_bias(bias, roundoff, scores);
  return scores;
}

Array compute_exp_variance(const Array& variance) {
  if ((variance < 1e-3).all()) {
    return variance;
  }
  // exp is nonlinear over a large error. Match it at two sigma, clamped to avoid overflow.
  return (((2 * variance.sqrt()).min(80).exp() - 1) / 2).square().max(variance.min(1e-3));
}

WeightStats make_softmax_weights(const Roundoff& roundoff, const Array& p,
                                 const Array& relative_variance) {
  return {.value = p,
          .variance = p.square() * relative_variance + p.min(roundoff.underflow).square()};
}

WeightStats compute_score_gradients(const Problem& problem, const Roundoff& roundoff,
                                    const ScoreStats& scores, const WeightStats& p, const Array& dp,
                                    const Array& dp_squared_l4, const Array& delta) {
  const double scale = problem.get_scale();
  const Array scaled_difference = scale * (dp - delta);
  WeightStats dscores = {.value = scores.derivative * p.value * scaled_difference};
  // Autograd through a merge rescales dout and rounds each channel again: once, or at every
  // low-precision running sum of out.
  const double merge_variance =
      roundoff.count_rounded_sums(OutputKind::out, 0) / 8 * roundoff.compute;
  const auto dp_variance = (roundoff.score + roundoff.dot) * (dp.square() + dp_squared_l4) +
                           merge_variance * dp_squared_l4 + square(roundoff.underflow);
  const auto p_term = (scores.derivative * scaled_difference).square() * p.variance;
  const auto dp_term = (scale * scores.derivative * p.value).square() * dp_variance;
  const auto derivative_term = (p.value * scaled_difference).square() * scores.derivative_variance;
  // Autograd rounds at each of about four steps from dP to the product with Q or K.
  const auto underflow =
      4 * dscores.value.abs().min(roundoff.underflow * std::max(1.0, std::abs(scale))).square();
  dscores.variance = p_term + dp_term + derivative_term + underflow;
  return dscores;
}

double get_sink(const Problem& problem, int64_t head) {
  const at::Tensor& sinks = problem.get_options().sinks;
  return sinks.defined() ? sinks[head].item<double>() : -std::numeric_limits<double>::infinity();
}

double compute_sink_factor(double key_weight) {
  return 1 / square(std::max(key_weight, 1e-100));
}

void SumStats::add(const SumStats& other) {
  extra_head_count += total.size() == 0 ? 0 : 1;
  total = total.size() == 0 ? other.total : Vector(total + other.total);
  max_running_squared_norm =
      std::max(max_running_squared_norm + other.max_running_squared_norm, total.squaredNorm());
  term_squared_norms += other.term_squared_norms;
  input_variance += other.input_variance;
  flushed_norm += other.flushed_norm;
  alternating_squared_norm += other.alternating_squared_norm;
  term_count += other.term_count;
}

double SumStats::compute_variance(const Roundoff& roundoff, double rounded_sum_count) const {
  // Each of at least four SIMD lanes performs a quarter of the additions, on a quarter of the sum.
  const double lane_variance =
      term_count / 4 * roundoff.accumulator * alternating_squared_norm / 16;
  return roundoff.get_sum_variance(rounded_sum_count, term_count) * get_squared_magnitude() +
         lane_variance + input_variance + square(flushed_norm) +
         roundoff.compute_underflow_variance(rounded_sum_count + extra_head_count, total.size());
}

SumStats compute_weighted_sum(const Roundoff& roundoff, const WeightStats& weights,
                              const TokenRange& range, const VectorStats& y) {
  const Array& w = weights.value;
  const auto copy_counts = range(range.tokens.copy_counts);
  const auto squared_norm = range(y.squared_norm);
  SumStats sum = {
      .term_squared_norms = (copy_counts * w.square() * squared_norm).sum(),
      .input_variance = (copy_counts * (weights.variance * squared_norm +
                                        w.square() * range(y.error_squared_norm)))
                            .sum(),
      .flushed_norm = (w.abs() < roundoff.underflow).select(w.abs() * squared_norm.sqrt(), 0).sum(),
      .alternating_squared_norm = range.count > 1 ? compute_alternating_norm(w, range, y.x) : 0,
      .term_count = copy_counts.sum()};
  accumulate_terms(std::views::iota(range.first, range.first + range.count), w, range, y.x, sum);
  if (!range.tokens.order.empty()) {
    accumulate_terms(range.tokens.order, w, range, y.x, sum);
  }
  return sum;
}

}  // namespace shardcheck::error_bound
