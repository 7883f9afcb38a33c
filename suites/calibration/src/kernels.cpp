#include "kernels.h"

#include <ATen/ATen.h>

#include <limits>

namespace shardcheck::calibration {
namespace {

constexpr double minus_inf = -std::numeric_limits<double>::infinity();

at::Tensor zero_empty_row_lse(const at::Tensor& lse) {
  return lse.masked_fill(lse.isneginf(), 0);
}

/// Computes the scores without the bias, with every product in `dtype`.
at::Tensor compute_scores(const RoundingVariant& variant, const KernelInputs& block,
                          at::ScalarType dtype) {
  const at::Tensor k = block.k.to(dtype).mT();
  const at::Tensor scores = variant.prescales_q ? (block.q * block.scale).to(dtype).matmul(k)
                                                : block.q.to(dtype).matmul(k) * block.scale;
  return block.softcap ? (scores / *block.softcap).tanh() * *block.softcap : scores;
}

/// Rounds `x` to the compute dtype and converts it to the accumulation dtype, as a tensor-core
/// matmul does with its operands.
at::Tensor round_operand(const at::Tensor& x, const KernelInputs& block) {
  return x.to(block.q.scalar_type()).to(block.bias.scalar_type());
}

// The forward kernels require that `block.bias` has no fully masked row.

BlockOutput run_eager(const RoundingVariant& variant, const KernelInputs& block) {
  const at::ScalarType dtype = block.q.scalar_type();
  const at::Tensor scores = compute_scores(variant, block, dtype) + block.bias.to(dtype);
  const at::Tensor upcast_scores = scores.to(block.bias.scalar_type());
  at::Tensor weights;
  if (variant.kernel == KernelKind::naive) {
    const at::Tensor exp_scores = (scores - scores.amax(3, /*keepdim=*/true).detach()).exp();
    weights = exp_scores / exp_scores.sum(3, /*keepdim=*/true);
  } else {
    weights = upcast_scores.softmax(3).to(dtype);
  }
  return {weights.matmul(block.v), upcast_scores.logsumexp(3, /*keepdim=*/true)};
}

BlockOutput run_flash(const RoundingVariant& variant, const KernelInputs& block) {
  const at::Tensor scores = compute_scores(variant, block, block.bias.scalar_type()) + block.bias;
  const at::Tensor row_max = scores.amax(3, /*keepdim=*/true);
  const at::Tensor exp_scores = (scores - row_max).exp();
  const at::Tensor row_sum = exp_scores.sum(3, /*keepdim=*/true);
  const at::Tensor out =
      round_operand(exp_scores, block).matmul(round_operand(block.v, block)) / row_sum;
  return {out.to(block.q.scalar_type()), row_max + row_sum.log()};
}

BlockOutput run_kernel(const RoundingVariant& variant, const KernelInputs& block) {
  if (variant.kernel == KernelKind::libtorch_flash) {
    const auto [out, lse] = at::_scaled_dot_product_flash_attention_for_cpu(
        block.q, block.k, block.v, 0, false, block.bias, block.scale);
    return {out, lse.unsqueeze(3)};
  }
  if (variant.kernel == KernelKind::libtorch_math) {
    const auto [out, weights] = at::_scaled_dot_product_attention_math(
        block.q, block.k, block.v, block.bias, 0, false, std::nullopt, block.scale);
    const at::Tensor scores = compute_scores(variant, block, block.bias.scalar_type()) + block.bias;
    return {out, scores.logsumexp(3, /*keepdim=*/true)};
  }
  return variant.kernel == KernelKind::flash ? run_flash(variant, block)
                                             : run_eager(variant, block);
}

Gradients run_flash_backward(const RoundingVariant& variant, const KernelInputs& block,
                             const BlockOutput& merged, const at::Tensor& dout) {
  const at::ScalarType dtype = block.q.scalar_type();
  const at::Tensor scores = compute_scores(variant, block, block.bias.scalar_type());
  const at::Tensor p = (scores + block.bias - zero_empty_row_lse(merged.lse)).exp();
  const at::Tensor upcast_dout = round_operand(dout, block);
  const at::Tensor delta =
      (upcast_dout * round_operand(merged.out, block)).sum(3, /*keepdim=*/true);
  at::Tensor ds = p * (upcast_dout.matmul(round_operand(block.v, block).mT()) - delta);
  if (block.softcap) {
    ds = ds * (1 - (scores / *block.softcap).square());
  }
  ds = round_operand(ds, block);
  return {(ds.matmul(round_operand(block.k, block)) * block.scale).to(dtype),
          (ds.mT().matmul(round_operand(block.q, block)) * block.scale).to(dtype),
          round_operand(p, block).mT().matmul(upcast_dout).to(dtype)};
}

}  // namespace

at::ScalarType get_accumulation_dtype(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

bool has_custom_backward(KernelKind kernel) {
  return kernel == KernelKind::flash || kernel == KernelKind::libtorch_flash;
}

BlockOutput compute_block_forward(const RoundingVariant& variant, const KernelInputs& block) {
  const at::Tensor is_empty_row = block.bias.isneginf().all(3, /*keepdim=*/true);
  KernelInputs nonempty_block = block;
  nonempty_block.bias = block.bias.masked_fill(is_empty_row, 0);
  const BlockOutput result = run_kernel(variant, nonempty_block);
  return {result.out.masked_fill(is_empty_row, 0), result.lse.masked_fill(is_empty_row, minus_inf)};
}

Gradients compute_block_backward(const RoundingVariant& variant, const KernelInputs& block,
                                 const BlockOutput& merged, const at::Tensor& dout) {
  if (variant.kernel == KernelKind::flash) {
    return run_flash_backward(variant, block, merged, dout);
  }
  const auto [dq, dk, dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      dout, block.q, block.k, block.v, merged.out, zero_empty_row_lse(merged.lse).squeeze(3), 0,
      false, block.bias, block.scale);
  return {dq, dk, dv};
}

BlockOutput merge_outputs(const BlockOutput& a, const BlockOutput& b) {
  const at::Tensor is_empty_row = a.lse.isneginf() & b.lse.isneginf();
  const at::Tensor row_max = zero_empty_row_lse(at::maximum(a.lse, b.lse)).detach();
  const at::Tensor row_sum = (a.lse - row_max).exp() + (b.lse - row_max).exp();
  const at::Tensor lse = row_max + row_sum.masked_fill(is_empty_row, 1).log();
  return {a.out * (a.lse - lse).exp() + b.out * (b.lse - lse).exp(),
          lse.masked_fill(is_empty_row, minus_inf)};
}

}  // namespace shardcheck::calibration
