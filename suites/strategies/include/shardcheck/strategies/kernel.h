#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace shardcheck::strategies {

/// Inside a strategy, tensors are [batch, heads, seq_len, head_dim].
inline constexpr int64_t head_axis = 1;
inline constexpr int64_t sequence_axis = 2;

/// Returns fp64 if `x` is fp64, and fp32 otherwise.
at::ScalarType get_accumulation_dtype(const at::Tensor& x);
at::Tensor to_accumulation_dtype(const at::Tensor& x);

/// Attention over a subset of the keys. A fully masked query has `out` 0 and `lse` -inf.
struct Partial {
  /// [batch, heads, q_len, v_head_dim].
  at::Tensor out;
  /// [batch, heads, q_len], natural log.
  at::Tensor lse;
};

/// Merges results over disjoint key sets. Handles fully masked queries and any score magnitude.
Partial merge_partials(const Partial& a, const Partial& b);

struct Qkv {
  at::Tensor q, k, v;
};

/// The transformation from q.k to an attention score.
struct ScoreOptions {
  double scale = 1;
  std::optional<double> softcap;
  /// Query i attends to keys 0 to i.
  bool causal = false;
  /// Optional additive mask: [batch, heads or 1, q_len or 1, kv_len], in the accumulation dtype.
  at::Tensor mask;
};

/// Returns whether LibTorch's fused kernel, which materializes no score matrix, supports the call.
bool can_use_fused_kernel(const Qkv& x, const ScoreOptions& options);

/// Returns the result of `x.q` with every key masked.
Partial make_empty_partial(const Qkv& x);

/// Returns zeros with the shapes of `x`, in the accumulation dtype.
Qkv make_zero_gradients(const Qkv& x);

/// Computes local attention in the accumulation dtype, outside autograd. Any axis may be empty.
Partial compute_attention_forward(const Qkv& x, const ScoreOptions& options);

/// Computes the terms of dQ, dK and dV from the queries and keys in `x`, in the accumulation dtype.
/// `merged` is the forward result of these queries over all keys, including those not in `x`.
Qkv compute_attention_backward(const Qkv& x, const ScoreOptions& options, const Partial& merged,
                               const at::Tensor& dout);

}  // namespace shardcheck::strategies
