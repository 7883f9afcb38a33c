#pragma once

#include <shardcheck/internal/error_bound.h>

#include <cstdint>

namespace shardcheck::error_bound {

inline double square(double x) {
  return x * x;
}

/// The magnitude of each kind of rounding error. Except for `fast_math` and `underflow`, these are
/// squared relative errors, so independent ones add.
struct Roundoff {
  Roundoff(const NumericsConfig& numerics, const AttentionShape& shape);

  /// One rounding to the compute dtype.
  double compute = 0;
  /// One rounding in an accumulator: fp32, or fp64 for fp64 inputs.
  double accumulator = 0;
  /// `compute` with `Precision::rounds_scores`, otherwise 0.
  double score = 0;
  /// A dot product over head_dim.
  double dot = 0;
  /// tanh, for which 16-bit GPU kernels use an 11-bit approximation.
  double tanh = 0;
  /// The absolute variance of an LSE from the fast exp and log of 16-bit kernels.
  double fast_math = 0;
  /// The absolute error of rounding a value that underflows the compute dtype.
  double underflow = 0;

  /// Returns how many running sums over `token_count` tokens are rounded to the compute dtype.
  double count_rounded_sums(OutputKind kind, int64_t token_count) const;
  /// Returns the error of a sum of `term_count` products, from its weights, running sums,
  /// accumulator and result.
  double get_sum_variance(double rounded_sum_count, double term_count) const;
  /// Computes the absolute variance of `head_dim` values that underflow at each rounding of a sum.
  double compute_underflow_variance(double rounded_sum_count, int64_t head_dim) const;
  /// Returns the error of rescaling partial outputs by differences of LSEs near `lse`.
  double get_merge_variance(double lse) const;

 private:
  Precision precision_;
  int world_size_ = 1;
  int64_t group_size_ = 1;
};

/// Computes a lower bound on the magnitude of the dominant scores in a row of `key_count` keys.
/// Their weighted mean is the LSE minus the weights' entropy, which is at most log(key_count).
double compute_score_lower_bound(double lse, int64_t key_count);

}  // namespace shardcheck::error_bound
