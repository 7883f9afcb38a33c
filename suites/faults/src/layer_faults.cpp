#include "registry.h"

#include <shardcheck/strategies/builtin_layers.h>
#include <shardcheck/strategies/joint_block.h>
#include <shardcheck/strategies/tensor_parallel.h>

#include <algorithm>

namespace shardcheck::faults {
namespace {

struct BiasOnEveryRank : TensorParallel {
  using TensorParallel::TensorParallel;
  at::Tensor apply_output_projection(const at::Tensor& x, const std::string& name) override {
    const at::Tensor weight = get_weight(name + ".weight");
    return reduce_tokens(linear(x, weight, get_weight(name + ".bias")));
  }
};

struct NoForwardAllReduce : TensorParallel {
  using TensorParallel::TensorParallel;
  at::Tensor apply_output_projection(const at::Tensor& x, const std::string& name) override {
    const at::Tensor weight = get_weight(name + ".weight");
    const at::Tensor bias = get_weight(name + ".bias");
    // Only rank 0 adds the bias, so the missing all-reduce is the only bug.
    return linear(x, weight, get_group()->getRank() == 0 ? bias : at::Tensor());
  }
};

struct NoBackwardAllReduce : TensorParallel {
  using TensorParallel::TensorParallel;
  at::Tensor gather_tokens(const at::Tensor& x) override { return x; }
};

struct NormGradientsNotSummed : TensorParallel {
  using TensorParallel::TensorParallel;
  bool has_partial_gradient(const std::string& name) const override {
    return !name.starts_with("norm") && TensorParallel::has_partial_gradient(name);
  }
};

struct QkNormGradientsNotSummed : TensorParallel {
  using TensorParallel::TensorParallel;
  bool has_partial_gradient(const std::string& /*name*/) const override { return false; }
};

/// If the world size divides `head_dim`, the local element count matches and no error is raised.
struct ShardsInnerAxis : TensorParallel {
  using TensorParallel::TensorParallel;
  Placement get_head_placement(const Sharding& flat, int64_t heads) const override {
    const int world_size = get_group()->getSize();
    return get_options().kv_heads % world_size == 0 && get_options().head_dim % world_size == 0
               ? sharded(1)
               : TensorParallel::get_head_placement(flat, heads);
  }
};

struct DropsCuSeqlens : EagerLayer {
  using EagerLayer::EagerLayer;
  at::Tensor apply_attention(const LayerInput& input) override {
    const bool is_packed = get_options().attention.layout == Layout::thd;
    return EagerLayer::apply_attention(is_packed ? LayerInput{input.x, input.memory} : input);
  }
};

template <class Layer>
Equivalence make_tp_attention() {
  return make_tensor_parallel_layer("tp-attention", LayerKind::attention,
                                    ActivationSharding::replicated, make_layer<Layer>);
}

template <class Layer>
Equivalence make_tp_mlp() {
  return make_tensor_parallel_layer("tp-mlp", LayerKind::mlp, ActivationSharding::replicated,
                                    make_layer<Layer>);
}

Equivalence make_contiguous_qkv_fault() {
  Equivalence layer = make_tp_attention<TensorParallel>();
  layer.contract.gqa = false;
  layer.signature = [make_correct_signature = layer.signature](const Case& c) {
    Signature signature = make_correct_signature(c);
    for (InputSpec& input : signature.inputs) {
      if (input.name.starts_with("qkv.")) {
        input.placement = sharded(0, {.inner = 3 * c.head_dim});
      }
    }
    return signature;
  };
  return layer;
}

Equivalence make_inner_axis_fault() {
  Equivalence layer = make_tp_attention<ShardsInnerAxis>();
  layer.contract.heads_divisible = true;
  // These features would reject the reduced `head_dim`, making the bug a crash.
  layer.contract.rope = layer.contract.gqa = false;
  std::ranges::find(layer.sizes, "qk_norm", &Size::name)->max = 0;
  return layer;
}

Equivalence make_dropped_cu_seqlens_fault() {
  UserLayer layer = make_packed_layer();
  layer.function = [](const LayerCall& call) {
    return DropsCuSeqlens(call.weights, call.options).forward(LayerKind::transformer, call);
  };
  return packed_and_padded(layer);
}

Equivalence make_unpadded_tables_fault() {
  PaddingPlan plan = make_joint_padding_plan();
  std::erase_if(plan.inputs,
                [](const TokenAxis& spec) { return spec.tensor.starts_with("text_"); });
  return make_joint_block("joint-block", plan);
}

Equivalence make_unmasked_prompt_padding_fault() {
  PaddingPlan plan = make_joint_padding_plan();
  std::ranges::find(plan.inputs, "text_mask", &TokenAxis::tensor)->fill = Fill::one;
  return make_joint_block("joint-block", plan);
}

}  // namespace

void add_layer_faults(FaultRegistry& registry) {
  registry.set_kind("Sharding through a reshape");
  registry.add_layer("fused-qkv-as-one-block",
                     "shards the fused QKV weight contiguously instead of by head",
                     make_contiguous_qkv_fault(), {.cause = "input-misread"});
  registry.add_layer("sharding-on-inner-axis",
                     "reshapes a shard of the heads as a shard of head_dim",
                     make_inner_axis_fault(), {.cause = "sharded-inner-axis"});

  registry.set_kind("Tensor-parallel reductions");
  registry.add_layer("bias-on-every-rank", "adds the output bias before the all-reduce",
                     make_tp_mlp<BiasOnEveryRank>(), {.cause = "input-counted-per-rank"});
  registry.add_layer("no-forward-all-reduce", "returns the output as a partial sum",
                     make_tp_mlp<NoForwardAllReduce>(), {.cause = "not-summed"});
  registry.add_layer("no-backward-all-reduce", "leaves the input gradient as a partial sum",
                     make_tp_mlp<NoBackwardAllReduce>(), {.cause = "gradient-not-summed"});
  registry.add_layer(
      "norm-gradients-not-summed", "computes norm gradients from local tokens only",
      make_tensor_parallel_layer("sp-layer", LayerKind::transformer, ActivationSharding::sequence,
                                 make_layer<NormGradientsNotSummed>),
      {.cause = "gradient-not-summed"});
  registry.add_layer(
      "qk-norm-gradients-not-summed", "computes QK norm gradients from local heads only",
      make_tp_attention<QkNormGradientsNotSummed>(), {.cause = "gradient-not-summed"});

  registry.set_kind("Sequence lengths in layers");
  registry.add_layer("cu-seqlens-not-passed",
                     "does not pass cu_seqlens from the transformer layer to its attention",
                     make_dropped_cu_seqlens_fault(), {.cause = "ignores-cu-seqlens"});
  registry.add_layer("prompt-padded-alone", "pads the prompt, but not its RoPE table or its mask",
                     make_unpadded_tables_fault(), {.verdict = Verdict::crashed});
  registry.add_layer("prompt-padding-visible",
                     "pads the prompt's mask with ones, so the padding is not masked",
                     make_unmasked_prompt_padding_fault(), {});
}

}  // namespace shardcheck::faults
