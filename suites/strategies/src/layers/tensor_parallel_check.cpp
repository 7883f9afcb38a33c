// The placements, sizes, contract and reference of a tensor-parallel layer.

#include <shardcheck/internal/layer_specs.h>
#include <shardcheck/internal/plan.h>
#include <shardcheck/serialization.h>
#include <shardcheck/strategies/tensor_parallel.h>

#include <format>
#include <stdexcept>

namespace shardcheck::strategies {
namespace {

/// The fused weight has the rows of Q, then K, then V. Each rank owns its heads in all three.
ShardSpec make_fused_qkv_spec(const LayerOptions& options, int world_size) {
  if (options.kv_heads == options.heads) {
    return {.outer = 3, .inner = options.head_dim};
  }
  const SplitSizes kv_heads = make_balanced_sizes(options.kv_heads, world_size);
  ShardSpec spec = {.inner = options.head_dim};
  for (const int64_t heads_per_group : {options.heads / options.kv_heads, int64_t{1}, int64_t{1}}) {
    for (int rank = 0; rank < world_size; ++rank) {
      spec.owners.insert(spec.owners.end(), kv_heads[rank] * heads_per_group, rank);
    }
  }
  return spec;
}

struct LayerConfig {
  LayerKind kind;
  ActivationSharding activations;

  std::string get_tensor_axis() const {
    return activations == ActivationSharding::context ? "tensor" : "";
  }

  LayerOptions make_options(const Case& c) const {
    if (kind == LayerKind::mlp) {
      return {.attention = {.layout = Layout::thd}};
    }
    LayerOptions options = make_layer_options(c);
    if (kind == LayerKind::transformer && c.sizes.at("rms_norm") != 0) {
      options.norm = Norm::rms;
    }
    return options;
  }

  /// Returns a bool mask, false on padding, shaped like the global `x` with a last axis of size 1.
  at::Tensor make_valid_token_mask(Case c, const LayerOptions& options) const {
    c.mesh = 1;
    const at::Tensor mask = make_token_mask(make_plan(c).problem.get_q_layout());
    const bool is_flattened =
        options.attention.layout == Layout::thd || activations == ActivationSharding::sequence;
    return (is_flattened ? mask.flatten() : mask).unsqueeze(-1);
  }

  Placement get_activation_placement(const Case& c) const {
    if (activations == ActivationSharding::context) {
      if (c.layout == Layout::thd && *c.per_sequence) {
        throw std::invalid_argument(
            "per_sequence must be false for a context-parallel layer, got true");
      }
      return sharded("context", -2, {*c.partition}) + sharded("tensor", -2);
    }
    if (c.partition != Partition::balanced) {
      throw std::invalid_argument(
          std::format("partition must be balanced without a context axis, got {}",
                      to_string(c.partition.value())));
    }
    return activations == ActivationSharding::sequence ? sharded(0) : replicated();
  }

  Placement get_weight_placement(const std::string& name, const LayerOptions& options,
                                 const Mesh& mesh) const {
    const std::string axis = get_tensor_axis();
    if (name.starts_with("qkv.")) {
      return sharded(axis, 0, make_fused_qkv_spec(options, get_axis_size(mesh, axis)));
    }
    if (name == "out.weight") {
      return sharded(axis, 1, {.inner = options.heads / options.kv_heads * options.head_dim});
    }
    if (name.starts_with("fc1.") || name == "fc2.weight") {
      return sharded(axis, name == "fc2.weight" ? 1 : 0);
    }
    return replicated();
  }

  Signature make_signature(const Case& c) const {
    const LayerOptions options = make_options(c);
    const auto get_size = [&](const char* name) {
      return c.sizes.contains(name) ? c.sizes.at(name) : 0;
    };
    std::vector<int64_t> shape = {get_size("tokens"), get_size("width")};
    at::Tensor valid_tokens;
    if (kind != LayerKind::mlp) {
      valid_tokens = make_valid_token_mask(c, options);
      shape = valid_tokens.sizes().vec();
      shape.back() = get_size("width");
    }
    const Placement placement = get_activation_placement(c);
    Signature signature = {{{"x", shape, placement}},
                           {{.name = "out", .placement = placement, .judged = valid_tokens}}};
    const LayerShape layer_shape = {kind, get_size("width"), get_size("hidden"),
                                    get_size("qk_norm") != 0};
    const double batch_size = c.layout == Layout::thd ? 1 : std::max<double>(c.seq_lens.size(), 1);
    const double seq_len =
        (valid_tokens.defined() ? valid_tokens.numel() : get_size("tokens")) / batch_size;
    signature.working_elements =
        count_working_elements(layer_shape, options, batch_size, seq_len, seq_len);
    for (InputSpec& spec : make_weight_specs(layer_shape, options)) {
      spec.placement = get_weight_placement(spec.name, options, c.mesh);
      signature.inputs.push_back(std::move(spec));
    }
    if (const int world_size = get_axis_size(c.mesh, get_tensor_axis());
        kind != LayerKind::mlp && world_size > 1 && c.head_dim % world_size == 0) {
      signature.suspects.push_back(make_inner_axis_hypothesis(world_size));
    }
    return signature;
  }

  static FaultHypothesis make_inner_axis_hypothesis(int world_size) {
    return {
        "sharded-inner-axis",
        "A reshape moved the sharding to the inner axis: each rank's shard of [heads * head_dim] "
        "contains complete heads, but is treated as a slice of every head.",
        [world_size](FunctionCall& call) {
          Case& c = call.case_;
          c.scale = c.scale.value_or(1 / std::sqrt(c.head_dim));
          c.heads *= world_size;
          c.kv_heads *= world_size;
          c.v_head_dim = c.head_dim /= world_size;
        }};
  }

  /// Restores the batch axis of `x`, which sequence parallelism flattens.
  LayerInput make_global_input(const FunctionCall& call) const {
    const at::Tensor& x = call["x"];
    const int64_t batch_size = std::ssize(call.case_.seq_lens);
    const bool is_flattened = x.dim() == 2 && batch_size > 0 && call.case_.layout != Layout::thd;
    return {is_flattened ? x.unflatten(0, {batch_size, x.size(0) / batch_size}) : x};
  }

  std::vector<Size> list_sizes() const {
    std::vector<Size> sizes = {{"width", 3, 24}};
    if (kind != LayerKind::attention) {
      sizes.push_back({"hidden", 1, 40});
    }
    sizes.push_back(kind == LayerKind::mlp
                        ? Size{"tokens", 1, 24}
                        : Size{.name = "qk_norm", .min = 0, .max = 1, .usual = 0});
    if (kind == LayerKind::transformer) {
      sizes.push_back({.name = "rms_norm", .min = 0, .max = 1, .usual = 0});
    }
    return sizes;
  }

  Contract make_contract() const {
    Contract contract = {
        .dtypes = {at::kFloat, at::kBFloat16, at::kHalf}, .backward = true, .thread_safe = true};
    if (kind != LayerKind::mlp) {
      contract.layouts = {Layout::bshd, Layout::thd};
      contract.per_sequence = false;
      contract.masks = {MaskKind::none, MaskKind::causal, MaskKind::window};
      contract.rope = contract.gqa = contract.ragged = contract.scale = true;
    }
    if (activations == ActivationSharding::context) {
      contract.other_partitions = everything().other_partitions;
      contract.mesh_axes = {"context", "tensor"};
    }
    return contract;
  }
};

}  // namespace

Equivalence make_tensor_parallel_layer(std::string name, LayerKind kind,
                                       ActivationSharding activations,
                                       const LayerFactory& factory) {
  const LayerConfig config = {kind, activations};
  const auto run_eager = [config](const FunctionCall& call) {
    EagerLayer layer(get_weights(call), config.make_options(call.case_));
    const at::Tensor out = layer.forward(config.kind, config.make_global_input(call));
    return NamedTensors{{"out", out.reshape(call["x"].sizes())}};
  };
  // The callable outlives the backward pass, so it owns the layer.
  const auto run_sharded = [config, factory,
                            layer = std::shared_ptr<EagerLayer>()](const RankCall& call) mutable {
    layer = factory(call, config.make_options(call.case_), config.activations);
    return NamedTensors{{"out", layer->forward(config.kind, {call["x"]})}};
  };
  const auto run_reference = [config](const FunctionCall& call) {
    return run_reference_layer(config.kind, call, config.make_global_input(call),
                               config.make_options(call.case_));
  };
  return {.name = std::move(name),
          .sizes = config.list_sizes(),
          .signature = std::bind_front(&LayerConfig::make_signature, config),
          .single = run_eager,
          .sharded = run_sharded,
          .contract = config.make_contract(),
          .takes_sequences = kind != LayerKind::mlp,
          .truth = run_reference};
}

}  // namespace shardcheck::strategies
