#include "registry.h"

#include <algorithm>
#include <limits>

namespace shardcheck::faults {
namespace {

struct UnmaskedPadding : UlyssesPadded {
  /// Pads the key indices with 0 instead of -1, so padding keys get the mask of key 0.
  PaddingPlan make_padding_plan(const ShardSizes& token_counts) override {
    PaddingPlan plan = UlyssesPadded::make_padding_plan(token_counts);
    std::ranges::find(plan.inputs, "kv_indices", &TokenAxis::tensor)->fill = Fill::zero;
    return plan;
  }
};

struct AttendsToShardPadding : Ring {
  AttentionBlock get_step_block(const ShardedQkv& qkv, const at::Tensor& kv, int step) override {
    AttentionBlock block = Ring::get_step_block(qkv, kv, step);
    std::ranges::replace(block.kv_indices, padding_index, 0);
    return block;
  }
};

/// The padding is masked, but a weight of 0 times NaN is NaN.
struct UninitializedPadding : UlyssesPadded {
  Partial forward(const AttentionBlock& block) override {
    AttentionBlock poisoned = block;
    const at::Tensor is_padding =
        to_index_tensor(block.kv_indices).eq(padding_index).unsqueeze(-1).to(block.v.device());
    poisoned.v = block.v.masked_fill(is_padding, std::numeric_limits<double>::quiet_NaN());
    return UlyssesPadded::forward(poisoned);
  }
};

/// Assumes unpadded length / world_size tokens on each rank, as if padding were sharded evenly.
struct UnpaddedLengthSplitEvenly : Ring {
  ShardedQkv load(const Shard& x) override {
    ShardedQkv qkv = Ring::load(x);
    for (const SequenceSpan& sequence : qkv.problem->get_kv_layout().spans) {
      for (IndexMap& map : qkv.kv_indices) {
        keep_first_tokens(map, sequence, sequence.length / qkv.get_world_size());
      }
    }
    return qkv;
  }

  static void keep_first_tokens(IndexMap& map, const SequenceSpan& sequence, int64_t count) {
    for (int64_t& token : map) {
      const bool is_inside = sequence.start <= token && token < sequence.start + sequence.length;
      if (is_inside && --count < 0) {
        token = padding_index;
      }
    }
  }
};

struct OffsetsFromUnpaddedLengths : AllGather {
  ShardedQkv load(const Shard& x) override {
    const SequenceLayout& layout = x.plan->problem.get_q_layout();
    Lengths packed = {.cu_seqlens = {0}};
    for (const SequenceSpan& sequence : layout.spans) {
      packed.cu_seqlens.push_back(packed.cu_seqlens.back() + sequence.length);
    }
    packed.cu_seqlens_padded = packed.cu_seqlens;
    packed.cu_seqlens_padded.back() = layout.seq_len;
    return with_mutated_options(
        AllGather::load(x), [&](AttentionOptions& options) { options.kv = options.q = packed; });
  }
};

void assume_right_padding(AttentionOptions& options) {
  options.q.padding = PaddingSide::right;
  options.kv = options.q;
}

}  // namespace

void add_padding_faults(FaultRegistry& registry) {
  registry.set_kind("Padding affects the result");
  registry.add<UnmaskedPadding>("unmasked-padding",
                                "pads with zeros and does not mask them in the softmax",
                                {.cause = "zero-padding"});
  registry.add<WithMutatedOptions<Ulysses, drop_lengths>>(
      "ignores-lengths", "attends to the padding of a batch's short sequences",
      {.cause = "sees-padding"}, {.ragged = true});
  registry.add<AttendsToShardPadding>("sees-filler",
                                      "attends to the shard padding of a zigzag partition",
                                      {.cause = "sees-padding"}, {.partition = Partition::zigzag});
  registry.add<UninitializedPadding>("uninitialised-padding",
                                     "masks its padding, but leaves NaN in the padding of V",
                                     {.cause = "stray-nan"});

  registry.set_kind("Padded versus unpadded length");
  registry.add<UnpaddedLengthSplitEvenly>(
      "real-length-split-evenly",
      "divides each unpadded length by the world size, though only some ranks have padding",
      {.cause = "misses-keys"},
      {.partition = Partition::zigzag,
       .layouts = {Layout::thd},
       .masks = {MaskKind::causal},
       .gaps = true});
  registry.add<OffsetsFromUnpaddedLengths>(
      "starts-from-real-lengths",
      "computes sequence offsets from cu_seqlens instead of cu_seqlens_padded",
      {.cause = "gaps-ignored"}, {.layouts = {Layout::thd}, .gaps = true});
  registry.add<WithMutatedOptions<AllGather, assume_right_padding>>(
      "assumes-right-padding", "assumes that left-padded sequences start at index 0",
      {.cause = "padding-side"}, {.ragged = true, .left_padding = true});
}

}  // namespace shardcheck::faults
