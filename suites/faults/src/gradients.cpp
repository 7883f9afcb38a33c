#include "registry.h"

#include <shardcheck/strategies/gradient.h>

#include <ATen/TensorOperators.h>

namespace shardcheck::faults {
namespace {

struct GradientsAveraged : AllGather {
  at::Tensor gather_kv(const ShardedQkv& qkv, const at::Tensor& kv) override {
    const at::Tensor gathered = AllGather::gather_kv(qkv, kv);
    return attach_backward(gathered.detach(), {gathered},
                           [world_size = qkv.get_world_size()](const at::Tensor& grad) {
                             return std::vector{grad / world_size};
                           });
  }
};

struct GradientsNotReduced : AllGather {
  at::Tensor gather_kv(const ShardedQkv& qkv, const at::Tensor& kv) override {
    auto slice_gradient = [sizes = get_shard_sizes(qkv.kv_indices),
                           rank = qkv.get_rank()](const at::Tensor& grad) {
      return std::vector{grad.split_with_sizes(sizes, sequence_axis)[rank]};
    };
    return attach_backward(AllGather::gather_kv(qkv, kv.detach()), {kv}, slice_gradient);
  }
};

struct GlobalRankInBackward : Ulysses {
  Output store(const Shard& x, const Partial& result) override {
    auto slice_gradient = [sizes = get_shard_sizes(x.plan->q.ranks),
                           rank = x.global_rank](const auto& grad) {
      return std::vector{grad.narrow(sequence_axis, 0, sizes.at(rank))};
    };
    return Ulysses::store(x, {attach_backward(result.out.detach(), {result.out}, slice_gradient)});
  }
};

/// Skips the last exchange, so each rank keeps the next rank's dK and dV.
struct GradientsNotReturnedToOwner : Ring {
  PendingTransfer start_ring_exchange(const ShardedQkv& qkv, const at::Tensor& buffer,
                                      int step) override {
    return step + 1 == qkv.get_world_size() ? PendingTransfer{.incoming = buffer}
                                            : Ring::start_ring_exchange(qkv, buffer, step);
  }
};

struct BackwardWithBlockLse : Ring {
  Qkv backward(const AttentionBlock& block, const Partial& /*merged*/,
               const at::Tensor& dout) override {
    return Ring::backward(block, forward(block), dout);
  }
};

struct BackwardWithoutMask : Ulysses {
  Qkv backward(const AttentionBlock& block, const Partial& merged,
               const at::Tensor& dout) override {
    return compute_attention_backward(block, {.scale = block.problem->get_scale()}, merged, dout);
  }
};

/// Repeats each KV head outside autograd, and propagates only the first copy's gradient.
struct KvGradientFromOneCopy : Ulysses {
  Qkv repeat_kv_heads(const ShardedQkv& qkv) override {
    const int64_t group_size = qkv.q.size(head_axis) / qkv.k.size(head_axis);
    const auto repeat_heads = [group_size](const at::Tensor& x) {
      const at::Tensor copies = x.detach().repeat_interleave(group_size, head_axis);
      return attach_backward(copies, {x}, [group_size](const at::Tensor& grad) {
        return std::vector{grad.slice(head_axis, 0, grad.size(head_axis), group_size)};
      });
    };
    return {qkv.q, repeat_heads(qkv.k), repeat_heads(qkv.v)};
  }
};

struct DropsLastValueGradient : Ulysses {
  Qkv backward(const AttentionBlock& block, const Partial& merged,
               const at::Tensor& dout) override {
    const Qkv grads = Ulysses::backward(block, merged, dout);
    grads.v.slice(sequence_axis, -1).zero_();
    return grads;
  }
};

}  // namespace

void add_gradient_faults(FaultRegistry& registry) {
  registry.set_kind("Backward only");
  const Contract training = {.backward = true};
  registry.add<GradientsAveraged>("gradients-averaged",
                                  "averages dK and dV over the ranks instead of summing",
                                  {.cause = "gradient-scale"}, training);
  registry.add<GradientsNotReduced>("gradients-not-reduced",
                                    "dK and dV come from the local queries only",
                                    {.cause = "gradient-not-reduced"}, training);
  registry.add<GlobalRankInBackward>(
      "global-rank-in-backward",
      "backward indexes a list of the group's sizes with the global rank",
      {.verdict = Verdict::crashed}, training);
  registry.add<GradientsNotReturnedToOwner>(
      "gradients-not-sent-home",
      "skips the last exchange, so each rank keeps its neighbor's dK and dV",
      {.cause = "gradient-wrong-rank"}, {.backward = true, .length_multiple = 1});
  registry.add<BackwardWithBlockLse>("backward-with-block-lse",
                                     "backward normalizes each block by its local LSE",
                                     {.cause = "gradient-local-softmax"}, training);
  registry.add<BackwardWithoutMask>("backward-without-mask", "backward omits the causal mask",
                                    {.cause = "gradient-mask"},
                                    {.masks = {MaskKind::causal}, .backward = true});
  registry.add<KvGradientFromOneCopy>(
      "kv-gradient-from-one-copy", "dK and dV come from the first query head of each group only",
      {.cause = "gradient-lost-head"}, {.gqa = true, .backward = true});
  registry.add<DropsLastValueGradient>("loses-last-value-gradient", "the last token's dV is zero",
                                       {.cause = "zero-gradient"}, training);
}

}  // namespace shardcheck::faults
