#include "registry.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/maximum.h>

#include <limits>
#include <numbers>

namespace shardcheck::faults {
namespace {

/// Averages `a` and `b` with the weights exp(lse - shift).
Partial merge_with_shift(const Partial& a, const Partial& b, const at::Tensor& shift) {
  const at::Tensor weight_a = (a.lse - shift).exp();
  const at::Tensor weight_b = (b.lse - shift).exp();
  const at::Tensor total = weight_a + weight_b;
  return {a.out * (weight_a / total).unsqueeze(-1) + b.out * (weight_b / total).unsqueeze(-1),
          shift + total.log()};
}

struct MergesBaseTwoLse : Decode {
  Partial forward(const AttentionBlock& block) override {
    const Partial result = Decode::forward(block);
    return {result.out, result.lse * std::numbers::log2e};
  }
};

struct EmptyLsePlusInf : Decode {
  Partial forward(const AttentionBlock& block) override {
    const Partial result = Decode::forward(block);
    const double infinity = std::numeric_limits<double>::infinity();
    return {result.out, result.lse.masked_fill(result.lse.isneginf(), infinity)};
  }
};

struct MergesTwoEmptyBlocks : Decode {
  Partial merge(const Partial& a, const Partial& b) override {
    return merge_with_shift(a, b, at::maximum(a.lse, b.lse));
  }
};

struct MergeOverflows : Ring {
  Partial merge(const Partial& a, const Partial& b) override {
    return merge_with_shift(a, b, a.lse.new_zeros({}));
  }
};

struct MergeUnweighted : Ring {
  Partial merge(const Partial& a, const Partial& b) override {
    return {(a.out + b.out) / 2, Ring::merge(a, b).lse};
  }
};

at::Tensor round_to_bf16(const at::Tensor& x) {
  return x.to(at::kBFloat16).to(x.scalar_type());
}

struct AccumulatesInBf16 : Ring {
  Partial merge(const Partial& a, const Partial& b) override {
    const Partial sum =
        Ring::merge({round_to_bf16(a.out), round_to_bf16(a.lse)}, {round_to_bf16(b.out), b.lse});
    return {round_to_bf16(sum.out), round_to_bf16(sum.lse)};
  }
};

struct ReturnsBaseTwoLse : AllGather {
  Output store(const Shard& x, const Partial& result) override {
    return AllGather::store(x, {result.out, result.lse * std::numbers::log2e});
  }
};

struct ReturnsLocalLse : Ring {
  Partial run_forward_ring(const ShardedQkv& qkv) override {
    return {Ring::run_forward_ring(qkv).out,
            forward(qkv.make_block(qkv.k, qkv.v, qkv.kv_indices[qkv.get_rank()])).lse};
  }
};

struct ReturnsFp32 : Ring {
  Partial attend(const Shard& /*x*/, const ShardedQkv& qkv) override {
    return run_forward_ring(qkv);
  }
};

struct ReplicatedKeysPerRank : Ring {
  void share_keys(const Shard& /*x*/, ShardedQkv& /*qkv*/) override {}
};

/// Deduplicates replicated keys only if the Ulysses axis has more than one rank.
struct ReplicatedKeysInPureRing : Hybrid {
  void share_keys(const Shard& x, ShardedQkv& qkv) override {
    if (x.case_.mesh.axes.back().size > 1) {
      Hybrid::share_keys(x, qkv);
    }
  }
};

struct SinkInEveryBlock : Ring {
  AttentionBlock get_step_block(const ShardedQkv& qkv, const at::Tensor& kv, int step) override {
    AttentionBlock block = Ring::get_step_block(qkv, kv, step);
    block.has_sinks = true;
    return block;
  }
};

}  // namespace

void add_merge_faults(FaultRegistry& registry) {
  registry.set_kind("LSE merge");
  registry.add<MergesBaseTwoLse>("merges-base-two-lse",
                                 "the kernel returns a base-2 LSE, but the merge assumes base e",
                                 {.cause = "merge-base"}, {.cross = true});
  registry.add<EmptyLsePlusInf>(
      "empty-lse-plus-inf",
      "the kernel returns LSE +inf for a fully masked row, but the merge expects -inf",
      {.cause = "zero-rows"}, {.cross = true});
  registry.add<MergesTwoEmptyBlocks>(
      "merges-two-empties", "subtracts -inf from -inf when both blocks are fully masked",
      {.cause = "empty-block-nan"}, {.masks = {MaskKind::causal, MaskKind::window}, .cross = true});
  registry.add<MergeOverflows>("merge-overflows", "takes exp(lse) without subtracting a maximum",
                               {.cause = "overflow"});
  registry.add<MergeUnweighted>("merge-unweighted", "averages partial results, ignoring their LSEs",
                                {.cause = "merge-unweighted"});
  registry.add<AccumulatesInBf16>("sums-in-bf16",
                                  "declares fp32 accumulation, but rounds to bf16 at every step",
                                  {.cause = "low-precision"}, {.precision = fp32_sums});
  registry.add<ReturnsBaseTwoLse>("returns-base-two-lse", "returns its LSE in base 2",
                                  {.cause = "lse-base"});
  registry.add<ReturnsLocalLse>("returns-local-lse", "returns the LSE of its local block",
                                {.cause = "lse-partial"});
  registry.add<ReturnsFp32>("returns-fp32",
                            "returns its fp32 accumulator without casting to the input dtype",
                            {.cause = "wrong-dtype"});

  registry.set_kind("Replicated term counted more than once");
  registry.add<ReplicatedKeysPerRank>(
      "replicated-keys-per-rank", "circulates every rank's copy of the replicated text keys",
      {.cause = "doubled-keys"}, {.streams = true, .replicated_streams = true});
  registry.add<ReplicatedKeysInPureRing>(
      "replicated-keys-in-pure-ring",
      "counts replicated text once only if the Ulysses axis has several ranks",
      {.cause = "doubled-keys"},
      {.streams = true, .replicated_streams = true, .mesh_axes = {"ring", "ulysses"}});
  registry.add<SinkInEveryBlock>("sink-in-every-block",
                                 "adds the attention sink at every step of the ring",
                                 {.cause = "repeated-sink"}, {.sinks = true});
}

}  // namespace shardcheck::faults
