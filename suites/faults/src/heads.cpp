#include "registry.h"

#include <ATen/ceil_div.h>

#include <cmath>

namespace shardcheck::faults {
namespace {

/// 6 query heads and 3 KV heads on 2 ranks become 6 and 4, so the GQA group size is no longer 2.
struct HeadsRoundedSeparately : Ulysses {
  Qkv repeat_kv_heads(const ShardedQkv& qkv) override {
    const int64_t heads = at::round_up<int64_t>(qkv.q.size(head_axis), qkv.get_world_size());
    const int64_t kv_heads = at::round_up<int64_t>(qkv.k.size(head_axis), qkv.get_world_size());
    IndexMap kv_head_indices(qkv.q.size(head_axis));
    for (int64_t head = 0; head < std::ssize(kv_head_indices); ++head) {
      kv_head_indices[head] = head * kv_heads / heads;
    }
    const auto expand_kv_heads = [&](const at::Tensor& x) {
      return pad_to_size(x, head_axis, kv_heads)
          .index_select(head_axis, to_index_tensor(kv_head_indices).to(x.device()));
    };
    return {qkv.q, expand_kv_heads(qkv.k), expand_kv_heads(qkv.v)};
  }
};

/// Uses `repeat` instead of `repeat_interleave`: KV heads 0 1 0 1 instead of 0 0 1 1.
struct KvHeadsTiled : Ulysses {
  Qkv repeat_kv_heads(const ShardedQkv& qkv) override {
    const int64_t group_size = qkv.q.size(head_axis) / qkv.k.size(head_axis);
    return {qkv.q, qkv.k.repeat({1, group_size, 1, 1}), qkv.v.repeat({1, group_size, 1, 1})};
  }
};

struct SplitsKvHeadsEvenly : Ulysses {
  Qkv repeat_kv_heads(const ShardedQkv& qkv) override {
    const auto split_by_rank = [world_size = qkv.get_world_size()](const at::Tensor& x) {
      return x.unflatten(head_axis, {world_size, x.size(head_axis) / world_size}).flatten(1, 2);
    };
    return {qkv.q, split_by_rank(qkv.k), split_by_rank(qkv.v)};
  }
};

struct OutputWithKvHeads : Ring {
  Output store(const Shard& x, const Partial& result) override {
    if (x.case_.v_head_dim == x.case_.head_dim) {
      return Ring::store(x, result);
    }
    const at::IntArrayRef sizes = result.out.sizes();
    const at::Tensor out = result.out.reshape({sizes[0], x.case_.kv_heads, sizes[2], sizes[3]});
    return Ring::store(x, {out, result.lse});
  }
};

struct DropsRemainderHeads : Ulysses {
  at::Tensor gather_heads(const at::Tensor& out, const ProcessGroupPtr& group,
                          const SplitSizes& token_counts, const SplitSizes& head_counts) override {
    const at::Tensor gathered = Ulysses::gather_heads(out, group, token_counts, head_counts);
    const int64_t count = gathered.size(head_axis);
    return pad_to_size(gathered.narrow(head_axis, 0, count - count % group->getSize()), head_axis,
                       count);
  }
};

struct SlopesByLocalHead : Ulysses {
  at::Tensor attend_heads(const Shard& x, const AttentionBlock& block) override {
    AttentionBlock local = block;
    local.first_head = 0;
    return Ulysses::attend_heads(x, local);
  }
};

/// Interprets the gathered heads, which are ordered [rank, head], as [head, rank].
struct HeadsInterleaved : Ulysses {
  at::Tensor gather_heads(const at::Tensor& out, const ProcessGroupPtr& group,
                          const SplitSizes& token_counts, const SplitSizes& head_counts) override {
    const at::Tensor gathered = Ulysses::gather_heads(out, group, token_counts, head_counts);
    return gathered.unflatten(head_axis, {group->getSize(), head_counts[0]})
        .transpose(1, 2)
        .flatten(1, 2);
  }
};

/// Reshapes the sequence-first output as batch-first. The element count matches.
struct OutputMixesAxes : Ulysses {
  at::Tensor gather_heads(const at::Tensor& out, const ProcessGroupPtr& group,
                          const SplitSizes& token_counts, const SplitSizes& head_counts) override {
    const at::Tensor sbhd =
        Ulysses::gather_heads(out, group, token_counts, head_counts).permute({2, 0, 1, 3});
    return sbhd.reshape({sbhd.size(1), sbhd.size(0), sbhd.size(2), sbhd.size(3)}).transpose(1, 2);
  }
};

/// Broadcasting aligns the batch axis of a [batch, keys] mask with the query axis.
struct KeyMaskWithoutAxes : Ulysses {
  Partial forward(const AttentionBlock& block) override {
    ScoreOptions options = make_score_options(block);
    if (options.mask.defined()) {
      const at::Tensor key_mask = options.mask.amax({head_axis, sequence_axis});
      options.mask =
          key_mask.expand({block.q.size(0), 1, block.q.size(sequence_axis), -1}).contiguous();
    }
    return compute_attention_forward(block, options);
  }
};

struct BroadcastsFirstSequenceMask : AllGather {
  ShardedQkv load(const Shard& x) override {
    return with_mutated_options(AllGather::load(x), [&](AttentionOptions& options) {
      const std::vector<int64_t>& lens = x.case_.kv_lens;
      options.kv = Lengths{.lens = std::vector(lens.size(), lens[0])};
      if (options.key_mask.defined()) {
        options.key_mask = options.key_mask.narrow(0, 0, 1);
      }
    });
  }
};

struct ScaleFromLocalHiddenSize : Ulysses {
  Partial forward(const AttentionBlock& block) override {
    ScoreOptions options = make_score_options(block);
    options.scale = 1 / std::sqrt(block.q.size(head_axis) * block.q.size(-1));
    return compute_attention_forward(block, options);
  }
};

}  // namespace

void add_head_faults(FaultRegistry& registry) {
  registry.set_kind("Heads");
  registry.add<HeadsRoundedSeparately>(
      "heads-rounded-separately",
      "rounds both head counts up to a multiple of the world size, changing the GQA groups",
      {.cause = "wrong-kv-head"}, {.gqa = true});
  registry.add<KvHeadsTiled>("kv-heads-tiled",
                             "repeats KV heads with repeat instead of repeat_interleave",
                             {.cause = "wrong-kv-head"}, {.gqa = true});
  registry.add<SplitsKvHeadsEvenly>(
      "splits-kv-heads-evenly", "cannot split fewer KV heads than ranks",
      {.verdict = Verdict::crashed}, {.gqa = true, .heads_divisible = true});
  registry.add<OutputWithKvHeads>(
      "output-with-kv-heads",
      "reshapes the output by the KV head count when v_head_dim != head_dim",
      {.verdict = Verdict::crashed}, {.gqa = true, .v_head_dim = true});
  registry.add<DropsRemainderHeads>("drops-spare-heads",
                                    "returns zeros for the last heads % world_size heads",
                                    {.cause = "zero-rows"});
  registry.add<SlopesByLocalHead>("slopes-by-local-head",
                                  "looks up ALiBi slopes by the local head index",
                                  {.cause = "term-of-other-head"}, {.alibi = true});
  registry.add<ScaleFromLocalHiddenSize>(
      "scale-from-local-width", "derives the scale from local_heads * head_dim instead of head_dim",
      {.cause = "wrong-scale"});

  registry.set_kind("Batch or axis order");
  registry.add<HeadsInterleaved>("heads-interleaved",
                                 "interleaves the ranks' heads after the second all-to-all",
                                 {.cause = "head-order"}, {.heads_divisible = true});
  registry.add<OutputMixesAxes>("return-mixes-axes", "reads a sequence-first result as batch-first",
                                {.cause = "axes-mixed"}, {.layouts = {Layout::sbhd}});
  registry.add<KeyMaskWithoutAxes>("key-mask-without-axes",
                                   "passes a [batch, keys] mask without its head and query axes",
                                   {.verdict = Verdict::crashed, .cause = "sees-masked-key"},
                                   {.masks = {MaskKind::none, MaskKind::key_padding}});
  registry.add<BroadcastsFirstSequenceMask>(
      "first-sequences-mask", "applies the first sequence's mask to the entire batch",
      {.cause = "mask-of-first-sequence"},
      {.masks = {MaskKind::none, MaskKind::key_padding}, .ragged = true});
}

}  // namespace shardcheck::faults
