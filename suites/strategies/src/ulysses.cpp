#include <shardcheck/strategies/ulysses.h>

#include <ATen/ceil_div.h>
#include <ATen/ops/cat.h>

#include <numeric>

namespace shardcheck::strategies {
namespace {

/// Returns the minimum number of copies of each KV head for which no rank gets more than
/// ceil(heads / world_size) query heads. One copy per query head always suffices.
int64_t count_kv_copies(int64_t heads, int64_t kv_heads, int64_t world_size) {
  const int64_t group_size = heads / kv_heads;
  const int64_t max_heads = at::ceil_div(heads, world_size);
  int64_t copy_count = 1;
  while (group_size % copy_count != 0 ||
         at::ceil_div(kv_heads * copy_count, world_size) * (group_size / copy_count) > max_heads) {
    ++copy_count;
  }
  return copy_count;
}

/// [batch, kv_heads * group_size, seq_len, d] -> [batch, kv_heads, seq_len, group_size * d].
at::Tensor fold_gqa_groups(const at::Tensor& q, int64_t group_size) {
  return group_size == 1
             ? q
             : q.unflatten(1, {q.size(1) / group_size, group_size}).transpose(2, 3).flatten(3);
}

/// Inverts `fold_gqa_groups`.
at::Tensor unfold_gqa_groups(const at::Tensor& q, int64_t group_size) {
  return group_size == 1
             ? q
             : q.unflatten(3, {group_size, q.size(3) / group_size}).transpose(2, 3).flatten(1, 2);
}

}  // namespace

Partial Ulysses::attend(const Shard& x, const ShardedQkv& qkv) {
  return {attend_by_heads(x, qkv, exchange_shard_sizes(x, qkv))};
}

at::Tensor Ulysses::attend_by_heads(const Shard& x, const ShardedQkv& qkv,
                                    const ShardSizes& token_counts) {
  const Qkv local = repeat_kv_heads(qkv);
  const int64_t kv_heads = local.k.size(head_axis);
  const SplitSizes kv_head_counts = make_balanced_sizes(kv_heads, qkv.get_world_size());
  SplitSizes head_counts = kv_head_counts;
  for (int64_t& count : head_counts) {
    count *= local.q.size(head_axis) / kv_heads;
  }
  const int64_t first_head =
      std::reduce(head_counts.begin(), head_counts.begin() + qkv.get_rank(), qkv.first_head);

  // Tokens stay in rank order, unsorted; the mask is built from their global indices.
  const AttentionBlock block = {scatter_heads(local, qkv.group, token_counts, kv_head_counts),
                                qkv.problem, concatenate_index_maps(qkv.q_indices),
                                concatenate_index_maps(qkv.kv_indices), first_head};
  return gather_heads(attend_heads(x, block), qkv.group, token_counts.q, head_counts);
}

ShardSizes Ulysses::exchange_shard_sizes(const Shard& x, const ShardedQkv& qkv) {
  return cache_.get(x.request, qkv.group, qkv.q.size(sequence_axis), qkv.k.size(sequence_axis),
                    qkv.q.device());
}

Qkv Ulysses::repeat_kv_heads(const ShardedQkv& qkv) {
  const int64_t copy_count =
      count_kv_copies(qkv.q.size(head_axis), qkv.k.size(head_axis), qkv.get_world_size());
  if (copy_count == 1) {
    return {qkv.q, qkv.k, qkv.v};
  }
  return {qkv.q, qkv.k.repeat_interleave(copy_count, head_axis),
          qkv.v.repeat_interleave(copy_count, head_axis)};
}

Qkv Ulysses::scatter_heads(const Qkv& local, const ProcessGroupPtr& group,
                           const ShardSizes& token_counts, const SplitSizes& kv_head_counts) {
  const auto scatter_tensors = [&](at::TensorList tensors, const SplitSizes& sizes) {
    SplitSizes channel_counts;
    for (const at::Tensor& tensor : tensors) {
      channel_counts.push_back(tensor.size(-1));
    }
    return all_to_all(at::cat(tensors, -1), group, {sequence_axis, sizes},
                      {head_axis, kv_head_counts})
        .split_with_sizes(channel_counts, -1);
  };
  const int64_t group_size = local.q.size(head_axis) / local.k.size(head_axis);
  const at::Tensor q = fold_gqa_groups(local.q, group_size);
  if (token_counts.q == token_counts.kv) {
    const auto qkv = scatter_tensors({q, local.k, local.v}, token_counts.q);
    return {unfold_gqa_groups(qkv[0], group_size), qkv[1], qkv[2]};
  }
  const auto kv = scatter_tensors({local.k, local.v}, token_counts.kv);
  return {unfold_gqa_groups(scatter_tensors({q}, token_counts.q)[0], group_size), kv[0], kv[1]};
}

at::Tensor Ulysses::attend_heads(const Shard& /*x*/, const AttentionBlock& block) {
  return attend_locally(block).out;
}

at::Tensor Ulysses::gather_heads(const at::Tensor& out, const ProcessGroupPtr& group,
                                 const SplitSizes& token_counts, const SplitSizes& head_counts) {
  return all_to_all(out, group, {head_axis, head_counts}, {sequence_axis, token_counts});
}

}  // namespace shardcheck::strategies
