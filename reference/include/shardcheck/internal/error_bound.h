#pragma once

#include <shardcheck/reference/attention.h>
#include <shardcheck/reference/precision.h>
#include <shardcheck/reference/problem.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace shardcheck {

/// The attention outputs that have an error bound.
enum class OutputKind { out, lse, dq, dk, dv };

/// Returns whether the output is indexed by key and KV head, rather than by query and query head.
constexpr bool is_kv_gradient(OutputKind kind) {
  return kind == OutputKind::dk || kind == OutputKind::dv;
}

/// The properties of an implementation that determine its rounding error.
struct NumericsConfig {
  /// The compute dtype, which the inputs and outputs have.
  at::ScalarType dtype = at::kBFloat16;
  Precision precision;
  int world_size = 1;
  /// A second summation order to allow for, such as rank by rank: a permutation of the token
  /// indices. Token order is always allowed for.
  std::vector<int64_t> q_order, kv_order;
};

/// The inputs of one attention call, in the problem's layout. `dout` may be undefined.
struct AttentionInputs {
  at::Tensor q, k, v, dout;
};

/// Identifies one (token, head) vector of an output. `token` is relative to the sequence's start.
struct ResultRow {
  int64_t sequence = 0;
  int64_t token = 0;
  int64_t head = 0;
};

/// A lower bound on the sigma of a row with 2-norm `norm` and query LSE `lse`:
/// sqrt((relative + per_lse * lse^2) * norm^2 + absolute).
struct SigmaFloor {
  double relative = 0;
  double per_lse = 0;
  double absolute = 0;
};

/// The expected rounding error of a correct implementation, derived from the data. For each row,
/// sigma is a conservative estimate of the error's 2-norm; docs/verdicts.md describes the model.
///
/// Sigma has three levels, each at least as large as the previous and more expensive, so that a row
/// with a small error is accepted cheaply: the floor, `EstimateLevel::quick`,
/// `EstimateLevel::full`. An ErrorBound caches intermediate results and is not thread-safe.
class ErrorBound {
 public:
  enum class EstimateLevel {
    quick,  ///< One pass over the row's terms.
    full,   ///< For dK and dV, adds the exact row errors of the queries with the largest weights.
  };

  /// `problem` must outlive the bound. `reference` is read only for dK and dV.
  ErrorBound(const Problem& problem, AttentionInputs inputs, AttentionResult reference,
             NumericsConfig numerics);
  ~ErrorBound();

  /// Returns the floor of `out` or a gradient for any head of `token`, without reading the tensors.
  SigmaFloor get_sigma_floor(OutputKind kind, int64_t sequence, int64_t token) const;
  /// Returns the floor of the LSE's sigma for a query whose reference LSE is `lse`.
  double get_lse_sigma_floor(int64_t sequence, int64_t token, double lse) const;
  /// Computes sigma relative to each element of a row of `out` or dV, for inputs in which all
  /// scores are 0 and V or dout contains only 0 and 1, so that no terms cancel.
  double compute_one_hot_sigma(OutputKind kind, int64_t sequence, int64_t token) const;

  /// Computes the sigma of `row`. Throws std::invalid_argument for a gradient without `dout`.
  double compute_sigma(OutputKind kind, const ResultRow& row,
                       EstimateLevel level = EstimateLevel::full);
  /// Returns a sort key that speeds up `compute_sigma`: for large inputs, only one GQA group of one
  /// sequence is cached at a time. Returns 0 for small inputs.
  int64_t get_cache_group(OutputKind kind, const ResultRow& row) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Returns a view of `lse` as [batch, seq_len, heads, 1], the shape of the other outputs.
at::Tensor view_lse_as_bshd(const at::Tensor& lse);

/// Returns the largest relative error of one rounding to `dtype`: 2^-8 for bf16.
double get_unit_roundoff(at::ScalarType dtype);

}  // namespace shardcheck
