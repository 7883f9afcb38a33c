#include <shardcheck/calibration/rounding_variants.h>

#include "kernels.h"

#include <shardcheck/reference/dense_mask.h>

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

namespace shardcheck::calibration {
namespace {

/// Returns the token indices of each step: one step for MergeKind::none, else one per non-empty
/// shard, in reverse ring order rotated by `start`. A replicated token counts on its first owner.
std::vector<at::Tensor> list_step_indices(MergeKind merge_kind, const SequencePartition& partition,
                                          int64_t token_count, uint64_t start) {
  if (merge_kind == MergeKind::none) {
    return {at::arange(token_count)};
  }
  std::vector<at::Tensor> steps;
  std::vector<bool> is_owned(token_count);
  for (const IndexMap& map : partition.ranks) {
    IndexMap tokens;
    for (const int64_t token : map) {
      if (token != padding_index && !is_owned[token]) {
        is_owned[token] = true;
        tokens.push_back(token);
      }
    }
    if (!tokens.empty()) {
      steps.push_back(to_index_tensor(tokens));
    }
  }
  std::ranges::reverse(steps);
  std::ranges::rotate(steps, steps.begin() + start % steps.size());
  return steps;
}

/// Applies RoPE to `x`, [batch, heads, seq_len, head_dim].
at::Tensor apply_variant_rope(const RoundingVariant& variant, const at::Tensor& x, const Rope& rope,
                              const at::Tensor& positions) {
  const at::ScalarType accumulation_dtype = get_accumulation_dtype(x.scalar_type());
  const at::ScalarType dtype = variant.low_precision_rope ? x.scalar_type() : accumulation_dtype;
  // Recover each pair's position, so that position * frequency rounds in the accumulation dtype.
  const at::Tensor frequencies = at::tensor(compute_rope_frequencies(rope, x.size(3)), at::kDouble);
  const at::Tensor pair_positions = (rope_angles(rope, positions, x.size(3)) / frequencies).round();
  const at::Tensor angles =
      (pair_positions.to(accumulation_dtype) * frequencies.to(accumulation_dtype)).unsqueeze(1);
  const at::Tensor cos = (angles.cos() * compute_rope_amplitude(rope)).to(dtype);
  const at::Tensor sin = (angles.sin() * compute_rope_amplitude(rope)).to(dtype);

  const int64_t pair_count = frequencies.numel();
  const int64_t axis = rope.pairing == RopePairing::half ? 3 : 4;
  const at::Tensor rotary_input = x.narrow(3, 0, 2 * pair_count).to(dtype);
  const auto components = (axis == 3 ? rotary_input.unflatten(3, {2, pair_count})
                                     : rotary_input.unflatten(3, {pair_count, 2}))
                              .unbind(axis);
  const at::Tensor rotated = at::stack(
      {components[0] * cos - components[1] * sin, components[0] * sin + components[1] * cos}, axis);
  return at::cat({rotated.flatten(3).to(x.scalar_type()), x.slice(3, 2 * pair_count)}, 3);
}

/// Builds the block of all queries and keys. `leaves` holds Q, K and V in the case's layout.
KernelInputs make_global_block(const RoundingVariant& variant, const Problem& problem,
                               const std::vector<at::Tensor>& leaves) {
  const AttentionOptions& options = problem.get_options();
  const AttentionShape& shape = problem.get_shape();
  const auto to_bhsd = [&](const at::Tensor& x) {
    return as_bshd(x, options.layout).transpose(1, 2);
  };
  KernelInputs block = {
      .q = to_bhsd(leaves[0]),
      .k = to_bhsd(leaves[1]),
      .v = to_bhsd(leaves[2]),
      .bias = additive_mask(problem).to(get_accumulation_dtype(leaves[0].scalar_type())),
      .scale = problem.get_scale(),
      .softcap = options.softcap};
  if (options.rope) {
    block.q = apply_variant_rope(variant, block.q, *options.rope, problem.compute_q_positions());
    block.k = apply_variant_rope(variant, block.k, *options.rope, problem.compute_kv_positions());
  }
  block.q = block.q.contiguous();
  block.k = block.k.repeat_interleave(shape.heads / shape.kv_heads, 1);
  block.v = block.v.repeat_interleave(shape.heads / shape.kv_heads, 1);
  return block;
}

KernelInputs select_keys(KernelInputs block, const at::Tensor& keys) {
  block.k = block.k.index_select(2, keys);
  block.v = block.v.index_select(2, keys);
  block.bias = block.bias.index_select(3, keys);
  return block;
}

/// Returns the dtype of a ring's accumulators between steps.
at::ScalarType get_merge_dtype(const RoundingVariant& variant, const KernelInputs& block) {
  return variant.merge == MergeKind::low_precision ? block.q.scalar_type()
                                                   : block.bias.scalar_type();
}

BlockOutput compute_forward(const RoundingVariant& variant, const ShardingPlan& plan,
                            const KernelInputs& block) {
  const at::AutoGradMode mode(!has_custom_backward(variant.kernel));
  BlockOutput sum;
  for (const at::Tensor& keys :
       list_step_indices(variant.merge, plan.kv, block.k.size(2), plan.case_.seed)) {
    const BlockOutput partial = compute_block_forward(variant, select_keys(block, keys));
    sum = sum.out.defined() ? merge_outputs(sum, partial) : partial;
    sum.out = sum.out.to(get_merge_dtype(variant, block));
  }
  if (const at::Tensor& sinks = plan.problem.get_options().sinks; sinks.defined()) {
    const at::Tensor lse = sinks.to(sum.lse.scalar_type()).view({-1, 1, 1}).expand_as(sum.lse);
    sum = merge_outputs(sum, {at::zeros_like(sum.out), lse});
  }
  return {sum.out.to(block.q.scalar_type()), sum.lse};
}

/// Accumulates dQ over the KV shards, and dK and dV over the query shards.
Gradients compute_backward(const RoundingVariant& variant, const ShardingPlan& plan,
                           const KernelInputs& block, const BlockOutput& merged,
                           const at::Tensor& dout) {
  const at::NoGradGuard no_grad;
  if (variant.merge == MergeKind::none) {
    return compute_block_backward(variant, block, merged, dout);
  }
  const auto make_accumulator = [&](const at::Tensor& x) {
    return at::zeros_like(x, get_merge_dtype(variant, block));
  };
  Gradients sum = {make_accumulator(block.q), make_accumulator(block.k), make_accumulator(block.v)};
  for (const at::Tensor& keys :
       list_step_indices(variant.merge, plan.kv, block.k.size(2), plan.case_.seed)) {
    sum.dq += compute_block_backward(variant, select_keys(block, keys), merged, dout).dq;
  }
  for (const at::Tensor& queries :
       list_step_indices(variant.merge, plan.q, block.q.size(2), plan.case_.seed)) {
    const auto select_queries = [&](const at::Tensor& x) { return x.index_select(2, queries); };
    KernelInputs query_block = block;
    query_block.q = select_queries(block.q);
    query_block.bias = select_queries(block.bias);
    const Gradients step = compute_block_backward(
        variant, query_block, {select_queries(merged.out), select_queries(merged.lse)},
        select_queries(dout));
    sum.dk += step.dk;
    sum.dv += step.dv;
  }
  const at::ScalarType dtype = block.q.scalar_type();
  return {sum.dq.to(dtype), sum.dk.to(dtype), sum.dv.to(dtype)};
}

}  // namespace

Output compute_attention(const RoundingVariant& variant, const ShardingPlan& plan,
                         const GlobalInputs& inputs) {
  const Layout layout = plan.case_.layout;
  std::vector<at::Tensor> leaves;
  for (const at::Tensor& x : {inputs.q, inputs.k, inputs.v}) {
    leaves.push_back(x.detach().requires_grad_(plan.case_.backward));
  }
  const KernelInputs block = make_global_block(variant, plan.problem, leaves);
  const BlockOutput merged = compute_forward(variant, plan, block);
  const at::Tensor lse = merged.lse.detach().squeeze(3);
  Output result(from_bshd(merged.out.detach().transpose(1, 2), layout),
                layout == Layout::thd ? lse[0] : lse);
  if (!plan.case_.backward) {
    return result;
  }
  const at::Tensor dout = as_bshd(inputs.dout, layout).transpose(1, 2).contiguous();
  std::vector<at::Tensor> gradients;
  if (has_custom_backward(variant.kernel)) {
    const auto [dq, dk, dv] = compute_backward(variant, plan, block, merged, dout);
    gradients = torch::autograd::grad({block.q, block.k, block.v}, leaves, {dq, dk, dv});
  } else {
    gradients = torch::autograd::grad({merged.out}, leaves, {dout});
  }
  return {result.out, result.lse, gradients[0], gradients[1], gradients[2]};
}

}  // namespace shardcheck::calibration
