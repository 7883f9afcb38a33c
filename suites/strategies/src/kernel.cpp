#include <shardcheck/strategies/kernel.h>

#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/logaddexp.h>

#include <limits>

namespace shardcheck::strategies {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

/// The fused kernel assumes, without checking, that the last axis has stride 1.
at::Tensor to_kernel_input(const at::Tensor& x) {
  return to_accumulation_dtype(x.stride(-1) == 1 ? x : x.contiguous());
}

Qkv to_kernel_inputs(const Qkv& x) {
  return {to_kernel_input(x.q), to_kernel_input(x.k), to_kernel_input(x.v)};
}

bool is_empty(const Qkv& x) {
  return x.q.numel() == 0 || x.k.numel() == 0;
}

std::optional<at::Tensor> get_optional_mask(const ScoreOptions& options) {
  return options.mask.defined() ? std::optional(options.mask) : std::nullopt;
}

/// Replaces an LSE of -inf with 0, so a fully masked row has weights exp(-inf - 0) = 0, not NaN.
at::Tensor to_finite_lse(const at::Tensor& lse) {
  return lse.masked_fill(lse.isneginf(), 0);
}

/// Stacks the query heads of each GQA group: [batch, kv_heads, group_size * q_len, n].
at::Tensor stack_gqa_groups(const at::Tensor& t, const Qkv& x) {
  return t.reshape({t.size(0), x.k.size(head_axis), -1, t.size(3)});
}

at::Tensor unstack_gqa_groups(const at::Tensor& t, const Qkv& x) {
  return t.view({t.size(0), x.q.size(head_axis), -1, t.size(3)});
}

at::Tensor compute_capped_scores(const Qkv& x, const ScoreOptions& options) {
  at::Tensor scores =
      unstack_gqa_groups(stack_gqa_groups(x.q, x).matmul(x.k.mT()), x).mul_(options.scale);
  return options.softcap ? scores.div_(*options.softcap).tanh_().mul_(*options.softcap) : scores;
}

at::Tensor apply_mask(const at::Tensor& scores, const ScoreOptions& options) {
  if (options.causal) {
    return scores + scores.new_full({scores.size(2), scores.size(3)}, -infinity).triu_(1);
  }
  return options.mask.defined() ? scores + options.mask : scores;
}

at::Tensor compute_weights(const at::Tensor& masked_scores, const at::Tensor& lse) {
  return (masked_scores - to_finite_lse(lse).unsqueeze(-1)).exp_();
}

Partial run_eager_forward(const Qkv& x, const ScoreOptions& options) {
  const at::Tensor scores = apply_mask(compute_capped_scores(x, options), options);
  const at::Tensor lse = scores.logsumexp(-1);
  return {unstack_gqa_groups(stack_gqa_groups(compute_weights(scores, lse), x).matmul(x.v), x),
          lse};
}

Qkv run_eager_backward(const Qkv& x, const ScoreOptions& options, const Partial& merged,
                       const at::Tensor& dout) {
  const at::Tensor capped_scores = compute_capped_scores(x, options);
  const at::Tensor p = compute_weights(apply_mask(capped_scores, options), merged.lse);
  const at::Tensor dp = unstack_gqa_groups(stack_gqa_groups(dout, x).matmul(x.v.mT()), x);
  const at::Tensor delta = (dout * merged.out).sum(-1, /*keepdim=*/true);
  at::Tensor ds = dp.sub_(delta).mul_(p).mul_(options.scale);
  if (options.softcap) {
    ds.mul_(1 - (capped_scores / *options.softcap).square_());
  }
  ds = stack_gqa_groups(ds, x);
  return {.q = unstack_gqa_groups(ds.matmul(x.k), x),
          .k = ds.mT().matmul(stack_gqa_groups(x.q, x)),
          .v = stack_gqa_groups(p, x).mT().matmul(stack_gqa_groups(dout, x))};
}

Partial run_fused_forward(const Qkv& x, const ScoreOptions& options) {
  auto [out, lse] = at::_scaled_dot_product_flash_attention_for_cpu(
      x.q, x.k, x.v, /*dropout_p=*/0, options.causal, get_optional_mask(options), options.scale);
  if (options.mask.defined()) {
    // The kernel returns LSE 0 for a fully masked row, which would get nonzero weight in a merge.
    lse.masked_fill_(options.mask.amax(-1).isneginf(), -infinity);
  }
  return {out, lse};
}

Qkv run_fused_backward(const Qkv& x, const ScoreOptions& options, const Partial& merged,
                       const at::Tensor& dout) {
  auto [dq, dk, dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      dout, x.q, x.k, x.v, to_kernel_input(merged.out),
      options.mask.defined() ? to_finite_lse(merged.lse) : merged.lse,
      /*dropout_p=*/0, options.causal, get_optional_mask(options), options.scale);
  return {dq, dk, dv};
}

}  // namespace

at::ScalarType get_accumulation_dtype(const at::Tensor& x) {
  return x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

at::Tensor to_accumulation_dtype(const at::Tensor& x) {
  return x.scalar_type() == get_accumulation_dtype(x) ? x : x.to(get_accumulation_dtype(x));
}

Partial merge_partials(const Partial& a, const Partial& b) {
  // Only the difference is exponentiated, so nothing overflows. It is NaN if both rows are fully
  // masked; both outputs are then 0, so any finite weights are correct.
  const at::Tensor lse_difference = (a.lse - b.lse).nan_to_num_().unsqueeze(-1);
  return {(a.out * lse_difference.sigmoid()).addcmul_(b.out, lse_difference.neg().sigmoid_()),
          at::logaddexp(a.lse, b.lse)};
}

bool can_use_fused_kernel(const Qkv& x, const ScoreOptions& options) {
  // The kernel applies the mask before the scale, so a scale <= 0 would unmask keys.
  return x.q.is_cpu() && !options.softcap && options.scale > 0 && x.v.size(3) == x.q.size(3);
}

Partial make_empty_partial(const Qkv& x) {
  const at::IntArrayRef lse_shape = x.q.sizes().slice(0, 3);
  const at::ScalarType dtype = get_accumulation_dtype(x.q);
  return {x.q.new_zeros({lse_shape[0], lse_shape[1], lse_shape[2], x.v.size(3)}, dtype),
          x.q.new_full(lse_shape, -infinity, dtype)};
}

Qkv make_zero_gradients(const Qkv& x) {
  const auto make_zeros = [](const at::Tensor& t) {
    return t.new_zeros(t.sizes(), get_accumulation_dtype(t));
  };
  return {make_zeros(x.q), make_zeros(x.k), make_zeros(x.v)};
}

Partial compute_attention_forward(const Qkv& x, const ScoreOptions& options) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (is_empty(x)) {
    return make_empty_partial(x);
  }
  const auto forward = can_use_fused_kernel(x, options) ? run_fused_forward : run_eager_forward;
  return forward(to_kernel_inputs(x), options);
}

Qkv compute_attention_backward(const Qkv& x, const ScoreOptions& options, const Partial& merged,
                               const at::Tensor& dout) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (is_empty(x)) {
    return make_zero_gradients(x);
  }
  const auto backward = can_use_fused_kernel(x, options) ? run_fused_backward : run_eager_backward;
  return backward(to_kernel_inputs(x), options, merged, to_kernel_input(dout));
}

}  // namespace shardcheck::strategies
