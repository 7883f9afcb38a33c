#include "registry.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <format>
#include <stdexcept>

namespace shardcheck::faults {
namespace {

struct AssumesDivisible : Ulysses {
  ShardSizes exchange_shard_sizes(const Shard& x, const ShardedQkv& qkv) override {
    const ShardSizes token_counts = Ulysses::exchange_shard_sizes(x, qkv);
    if (const int64_t length = c10::sum_integers(token_counts.q);
        length % qkv.get_world_size() != 0) {
      throw std::runtime_error(std::format("sequence length {} is not divisible by {} ranks",
                                           length, qkv.get_world_size()));
    }
    return token_counts;
  }
};

struct AssumesEqualShards : Ulysses {
  ShardSizes exchange_shard_sizes(const Shard& /*x*/, const ShardedQkv& qkv) override {
    return {SplitSizes(qkv.get_world_size(), qkv.q.size(sequence_axis)),
            SplitSizes(qkv.get_world_size(), qkv.k.size(sequence_axis))};
  }
};

struct DropsRemainder : Ring {
  AttentionBlock get_step_block(const ShardedQkv& qkv, const at::Tensor& kv, int step) override {
    AttentionBlock block = Ring::get_step_block(qkv, kv, step);
    const int64_t key_count = qkv.problem->get_shape().kv_rows / qkv.get_world_size();
    std::fill(block.kv_indices.begin() + std::min(key_count, std::ssize(block.kv_indices)),
              block.kv_indices.end(), padding_index);
    return block;
  }
};

struct UntrimmedOutput : UlyssesPadded {
  PaddingPlan make_padding_plan(const ShardSizes& token_counts) override {
    PaddingPlan plan = UlyssesPadded::make_padding_plan(token_counts);
    plan.outputs.clear();
    return plan;
  }
};

struct OffsetFromLocalLength : AllGather {
  ShardedQkv load(const Shard& x) override {
    ShardedQkv qkv = AllGather::load(x);
    IndexMap& local = qkv.q_indices[qkv.get_rank()];
    for (int64_t i = 0; i < std::ssize(local); ++i) {
      local[i] =
          std::min(qkv.get_rank() * std::ssize(local) + i, qkv.problem->get_shape().q_rows - 1);
    }
    return qkv;
  }
};

struct EmptyShardLseZero : Decode {
  Partial forward(const AttentionBlock& block) override {
    const Partial result = Decode::forward(block);
    return {result.out,
            block.kv_indices.empty() ? result.lse.new_zeros(result.lse.sizes()) : result.lse};
  }
};

struct KernelRequiresKeys : Decode {
  Partial forward(const AttentionBlock& block) override {
    if (block.kv_indices.empty()) {
      throw std::runtime_error("the attention kernel needs at least one key");
    }
    return Decode::forward(block);
  }
};

struct EmptyShardReturnsEarly : AllGather {
  Partial attend(const Shard& x, const ShardedQkv& qkv) override {
    if (qkv.q.size(sequence_axis) == 0) {
      const Partial empty = make_empty_partial(qkv);
      return {empty.out.to(qkv.q.scalar_type()), empty.lse};
    }
    return AllGather::attend(x, qkv);
  }
};

/// The weights exp(score - lse) of a query with every key masked are exp(-inf + inf).
struct EmptyRowNanGradient : Ring {
  Qkv backward(const AttentionBlock& block, const Partial& merged,
               const at::Tensor& dout) override {
    const at::Tensor one_or_nan = merged.lse.sub(merged.lse).exp().unsqueeze(-1);
    return Ring::backward(block, merged, dout.mul(one_or_nan));
  }
};

}  // namespace

void add_length_faults(FaultRegistry& registry) {
  registry.set_kind("Non-divisible sequence");
  registry.add<AssumesDivisible>("assumes-divisible",
                                 "throws when the length is not divisible by the world size",
                                 {.verdict = Verdict::crashed});
  registry.add<AssumesEqualShards>("assumes-equal-shards",
                                   "assumes that every shard has the local length",
                                   {.verdict = Verdict::misuse});
  registry.add<DropsRemainder>("drops-remainder",
                               "reads only floor(length / world_size) keys of each shard",
                               {.cause = "misses-keys"});
  registry.add<UntrimmedOutput>("untrimmed-output", "returns the output with its padding",
                                {.cause = "wrong-shape"});
  registry.add<OffsetFromLocalLength>(
      "offset-from-local-length", "uses rank * local length as the query offset in the causal mask",
      {.cause = "misses-keys"}, {.masks = {MaskKind::causal}});

  registry.set_kind("Empty shard or sequence");
  registry.add<EmptyShardLseZero>("empty-shard-lse-zero", "a rank with no keys reports an LSE of 0",
                                  {.cause = "zero-keys"}, {.cross = true});
  registry.add<KernelRequiresKeys>("kernel-needs-keys", "its kernel throws on a rank with no keys",
                                   {.verdict = Verdict::crashed}, {.cross = true});
  registry.add<EmptyShardReturnsEarly>("empty-shard-returns-early",
                                       "a rank with no tokens skips the all-gather",
                                       {.verdict = Verdict::deadlock});
  registry.add<EmptyRowNanGradient>("empty-row-nan-gradient",
                                    "backward computes NaN from the LSE of a shard padding token",
                                    {.cause = "padding-gradient"},
                                    {.partition = Partition::zigzag,
                                     .layouts = {Layout::thd},
                                     .masks = {MaskKind::causal},
                                     .backward = true});
}

}  // namespace shardcheck::faults
