#include "registry.h"

#include <ATen/ops/arange.h>

#include <algorithm>
#include <stdexcept>

namespace shardcheck::faults {
namespace {

/// Selects `indices` from the global position table, for both Q and K.
Positions select_positions(const Shard& x, const at::Tensor& indices) {
  const at::Tensor positions = x.plan->problem.compute_q_positions().index_select(1, indices);
  return {positions, positions};
}

struct UnshardedRopeTable : Ulysses {
  Positions positions(const Shard& x) override {
    return select_positions(x, at::arange(x.q_index.numel()));
  }
};

struct RopeTableRestarts : Ring {
  Positions positions(const Shard& x) override {
    IndexMap indices = x.plan->q.ranks[x.group->getRank()];
    for (int64_t& index : indices) {
      int64_t start = 0;
      for (const SequenceSpan& sequence : x.plan->problem.get_q_layout().spans) {
        start = sequence.start <= index ? sequence.start : start;
      }
      index = std::max<int64_t>(index - start, 0);
    }
    return select_positions(x, to_index_tensor(indices));
  }
};

struct RopeAnglesInBf16 : Ulysses {
  at::Tensor angles(const Shard& x, const at::Tensor& positions) override {
    return Ulysses::angles(x, positions).to(at::kBFloat16).to(at::kDouble);
  }
};

/// The table is one entry too short, so the last token gets the previous token's position.
struct RopeTableOffByOne : AllGather {
  Positions positions(const Shard& x) override {
    const int64_t last_index = std::max<int64_t>(x.plan->problem.get_shape().q_rows - 2, 0);
    return select_positions(x, x.q_index.clamp(0, last_index));
  }
};

struct RopeIgnoresScaling : Ulysses {
  at::Tensor angles(const Shard& x, const at::Tensor& positions) override {
    const Rope& rope = *x.case_.rope;
    const Rope unscaled = {.theta = rope.theta, .rotary_dim = rope.rotary_dim, .axes = rope.axes};
    return rope_angles(unscaled, positions, x.case_.head_dim);
  }
};

struct ZigzagAsContiguous : Ring {
  ShardedQkv load(const Shard& x) override {
    ShardedQkv qkv = Ring::load(x);
    qkv.q_indices = make_contiguous_maps(qkv.q_indices, qkv.problem->get_shape().q_rows);
    qkv.kv_indices = make_contiguous_maps(qkv.kv_indices, qkv.problem->get_shape().kv_rows);
    return qkv;
  }
};

struct ZigzagRequiresCausal : Ring {
  AttentionBlock get_step_block(const ShardedQkv& qkv, const at::Tensor& kv, int step) override {
    if (step > 0 && !qkv.problem->get_options().mask.causal) {
      throw std::runtime_error("load balancing needs a causal mask");
    }
    return Ring::get_step_block(qkv, kv, step);
  }
};

struct ZigzagHalvesSwapped : Ring {
  Output store(const Shard& x, const Partial& result) override {
    const auto swap_halves = [](const at::Tensor& t) {
      return t.roll(t.size(sequence_axis) / 2, sequence_axis);
    };
    return Ring::store(x, {swap_halves(result.out), swap_halves(result.lse)});
  }
};

/// Uses the indices of rank + step for the block of rank - step. They are equal on 2 ranks.
struct RingDirectionReversed : Ring {
  AttentionBlock get_step_block(const ShardedQkv& qkv, const at::Tensor& kv, int step) override {
    AttentionBlock block = Ring::get_step_block(qkv, kv, step);
    const int64_t key_count = std::ssize(block.kv_indices);
    block.kv_indices = qkv.kv_indices[get_ring_peer(qkv, step)];
    block.kv_indices.resize(key_count, padding_index);
    return block;
  }
};

}  // namespace

void add_position_faults(FaultRegistry& registry) {
  registry.set_kind("RoPE position or precision");
  registry.add<UnshardedRopeTable>("unsharded-rope-table",
                                   "every rank reads the angle table from its start",
                                   {.cause = "rope-local-positions"}, {.rope = true});
  registry.add<RopeTableRestarts>(
      "rope-table-restarts", "each packed sequence reads a per-token angle table from its start",
      {.cause = "rope-restarts"},
      {.partition = Partition::zigzag,
       .layouts = {Layout::thd},
       .masks = {MaskKind::causal},
       .rope = true,
       .rope_variants = true});
  registry.add<RopeAnglesInBf16>("rope-angles-in-bf16", "rounds the angles to bf16",
                                 {.cause = "rope-precision"}, {.rope = true});
  registry.add<RopeTableOffByOne>("rope-table-one-short",
                                  "the last token gets the previous token's position",
                                  {.cause = "rope-one-token"}, {.rope = true});
  registry.add<RopeIgnoresScaling>(
      "rope-ignores-scaling", "builds its angle table without the scaling",
      {.cause = "rope-frequencies"}, {.rope = true, .rope_variants = true});

  registry.set_kind("Zigzag order");
  const Contract zigzag = {
      .partition = Partition::zigzag, .masks = {MaskKind::causal}, .length_multiple = 2};
  registry.add<ZigzagAsContiguous>("zigzag-as-consecutive",
                                   "masks zigzag shards as if they were contiguous",
                                   {.cause = "token-order"}, zigzag);
  registry.add<ZigzagRequiresCausal>(
      "zigzag-needs-causal", "its load balancer throws without a causal mask",
      {.verdict = Verdict::crashed},
      {.partition = Partition::zigzag, .masks = {MaskKind::none, MaskKind::causal}});
  registry.add<ZigzagHalvesSwapped>("zigzag-halves-swapped",
                                    "returns a rank's second chunk before its first",
                                    {.cause = "row-order"}, zigzag);
  registry.add<RingDirectionReversed>(
      "ring-counts-backwards", "masks each block as if it came from the opposite ring direction",
      {.cause = "sees-future"}, zigzag);
}

}  // namespace shardcheck::faults
