#pragma once

#include <shardcheck/calibration/rounding_variants.h>

#include <optional>

namespace shardcheck::calibration {

/// One attention block. q, k and v are [batch, heads, seq_len, head_dim], after RoPE, with KV
/// heads repeated to match the query heads.
struct KernelInputs {
  at::Tensor q, k, v;
  /// Additive mask in the accumulation dtype; -inf at masked positions.
  at::Tensor bias;
  double scale = 1;
  std::optional<double> softcap;
};

/// A fully masked row has out 0 and LSE -inf.
struct BlockOutput {
  at::Tensor out;
  /// [batch, heads, seq_len, 1], in the accumulation dtype.
  at::Tensor lse;
};

struct Gradients {
  at::Tensor dq, dk, dv;
};

/// Returns fp64 if `dtype` is fp64, else fp32.
at::ScalarType get_accumulation_dtype(at::ScalarType dtype);

/// Computes attention on `block`. Differentiable unless the kernel has a custom backward.
BlockOutput compute_block_forward(const RoundingVariant& variant, const KernelInputs& block);

bool has_custom_backward(KernelKind kernel);
/// Computes the gradients of `block`, given the forward result `merged` over all keys.
Gradients compute_block_backward(const RoundingVariant& variant, const KernelInputs& block,
                                 const BlockOutput& merged, const at::Tensor& dout);

/// Merges two results for the same queries in the accumulation dtype. Differentiable.
BlockOutput merge_outputs(const BlockOutput& a, const BlockOutput& b);

}  // namespace shardcheck::calibration
