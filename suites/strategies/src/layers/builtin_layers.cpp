#include <shardcheck/strategies/builtin_layers.h>
#include <shardcheck/strategies/joint_block.h>
#include <shardcheck/strategies/tensor_parallel.h>

namespace shardcheck {

UserLayer make_packed_layer() {
  const auto run_layer = [](const LayerCall& call) {
    return EagerLayer(call.weights, call.options).forward(LayerKind::transformer, call);
  };
  return {.name = "packed-layer",
          .function = run_layer,
          .qk_norm = true,
          .contract = {.layouts = {Layout::bshd, Layout::sbhd},
                       .dtypes = {at::kFloat, at::kBFloat16, at::kHalf},
                       .masks = {MaskKind::none, MaskKind::causal, MaskKind::window},
                       .rope = true,
                       .gqa = true,
                       .backward = true,
                       .empty_sequences = true,
                       .left_padding = true,
                       .cross = true,
                       .thread_safe = true}};
}

std::vector<Equivalence> list_builtin_layers() {
  using enum LayerKind;
  using enum strategies::ActivationSharding;
  using strategies::make_tensor_parallel_layer;
  std::vector<Equivalence> layers;
  const auto add_layer = [&](Equivalence layer, const char* summary) {
    layer.summary = summary;
    layers.push_back(std::move(layer));
  };
  add_layer(make_tensor_parallel_layer("tp-attention", attention, replicated),
            "tensor-parallel attention, with the fused QKV weight sharded by head");
  add_layer(make_tensor_parallel_layer("tp-mlp", mlp, replicated), "a tensor-parallel MLP");
  add_layer(make_tensor_parallel_layer("tp-layer", transformer, replicated),
            "a tensor-parallel transformer layer, with one all-reduce per block");
  add_layer(make_tensor_parallel_layer("sp-attention", attention, sequence),
            "tp-attention with sequence parallelism: all-gather in, reduce-scatter out");
  add_layer(make_tensor_parallel_layer("sp-mlp", mlp, sequence),
            "tp-mlp with sequence parallelism");
  add_layer(make_tensor_parallel_layer("sp-layer", transformer, sequence),
            "tp-layer with sequence parallelism");
  add_layer(
      make_tensor_parallel_layer("cp-tp-layer", transformer, context),
      "sp-layer along mesh.tensor, with context parallelism (ring attention) along mesh.context");
  add_layer(strategies::make_joint_block("joint-block"),
            "Qwen-Image's text and image attention block, padded to equal shards");
  add_layer(packed_and_padded(make_packed_layer()),
            "a single-device transformer layer, compared on packed and padded input");
  return layers;
}

}  // namespace shardcheck
