#pragma once

#include "samples.h"

#include <cstdint>
#include <limits>
#include <optional>

// Per-element formulas for layouts, masks and RoPE. Strategies take their masks and angles from the
// reference, so an error there would cancel in every check. These call nothing in the reference.
namespace shardcheck::test {

inline constexpr double masked_score = -std::numeric_limits<double>::infinity();

struct TokenLocation {
  int64_t sequence = 0;
  /// The index within the sequence.
  int64_t token = 0;
  int64_t length = 0;
};

/// Locate `index` on the sequence axis of Q, or of K and V; std::nullopt for padding.
std::optional<TokenLocation> find_query(const Sample& x, int64_t batch, int64_t index);
std::optional<TokenLocation> find_key(const Sample& x, int64_t batch, int64_t index);

/// Returns the term added to each score, or -inf: fp64 [batch, heads, q_rows, kv_rows].
at::Tensor compute_expected_bias(const Sample& x);

/// Return the RoPE positions: int64 [batch, seq_len, axes], 0 on padding.
at::Tensor compute_expected_q_positions(const Sample& x);
at::Tensor compute_expected_kv_positions(const Sample& x);

/// Returns each token's rotation matrix: fp64 [batch, seq_len, head_dim, head_dim].
at::Tensor compute_rotation_matrices(const Rope& rope, const at::Tensor& positions,
                                     int64_t head_dim);

/// Rotates `x` [batch, seq_len, heads, head_dim] by `compute_rotation_matrices`. Differentiable.
at::Tensor apply_rotation_matrices(const at::Tensor& x, const Rope& rope,
                                   const at::Tensor& positions);

}  // namespace shardcheck::test
