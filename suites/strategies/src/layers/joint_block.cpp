#include <shardcheck/internal/layer_specs.h>
#include <shardcheck/serialization.h>
#include <shardcheck/strategies/joint_block.h>

#include <ATen/ATen.h>

#include <cmath>
#include <format>
#include <random>
#include <stdexcept>

namespace shardcheck::strategies {
namespace {

/// The per-rank joint block. Requires equal shards, and all-gathers K and V.
class ShardedJointBlock : public EagerLayer {
 public:
  ShardedJointBlock(const RankCall& call, const LayerOptions& options, NamedTensors inputs)
      : EagerLayer(get_weights(call), options), group_(call.group), inputs_(std::move(inputs)) {}

 protected:
  at::Tensor attend(const QkvHeads& x, const AttentionOptions& attention) override {
    const std::vector<int64_t> lengths = {inputs_.at("text").size(1), inputs_.at("image").size(1)};
    const at::Tensor angles =
        at::cat({get_local_angles("text"), get_local_angles("image")}).unsqueeze(0);
    // Gather each stream separately, so that the key order matches the masks.
    const auto gather_streams = [&](const at::Tensor& local) {
      std::vector<at::Tensor> streams = local.split_with_sizes(lengths, 1);
      for (at::Tensor& stream : streams) {
        stream = all_gather(stream, group_, {1, SplitSizes(group_->getSize(), stream.size(1))});
      }
      return at::cat(streams, 1);
    };
    const QkvHeads gathered = {apply_rotation(x.q, *attention.rope, angles),
                               gather_streams(apply_rotation(x.k, *attention.rope, angles)),
                               gather_streams(x.v)};
    const at::Tensor key_mask = at::cat({get_key_mask("text"), get_key_mask("image")}, 1);
    const at::Tensor bias = key_mask.to(at::kFloat).log().unsqueeze(1).unsqueeze(1);
    return attend_eagerly(gathered, bias, 1 / std::sqrt(get_options().head_dim));
  }

 private:
  /// Selects the local tokens from the global angle table of `stream`.
  at::Tensor get_local_angles(const std::string& stream) const {
    const int64_t length = inputs_.at(stream).size(1);
    return inputs_.at(stream + "_angles").narrow(0, group_->getRank() * length, length);
  }

  at::Tensor get_key_mask(const std::string& stream) const {
    const at::Tensor& x = inputs_.at(stream);
    const std::vector<int64_t> shape = {x.size(0), x.size(1) * group_->getSize()};
    const auto mask = inputs_.find(stream + "_mask");
    return mask == inputs_.end() ? x.new_ones(shape, at::kBool) : mask->second.expand(shape);
  }

  ProcessGroupPtr group_;
  NamedTensors inputs_;
};

/// Uses Qwen-Image's RoPE axes: 16, 56 and 56 channels for `head_dim` 128.
LayerOptions make_joint_options(const Case& c) {
  const int64_t head_dim = c.sizes.at("head_dim");
  const int64_t spatial_dim = 2 * (7 * head_dim / 32);
  const Rope rope = {.pairing = RopePairing::interleaved,
                     .axes = {head_dim - 2 * spatial_dim, spatial_dim, spatial_dim}};
  return {.heads = c.sizes.at("heads"), .head_dim = head_dim, .attention = {.rope = rope}};
}

/// Returns int64 [text tokens + image tokens, 3].
at::Tensor make_joint_positions(const FunctionCall& call) {
  return qwen_image_positions(call.size("text"), {{1, call.size("rows"), call.size("columns")}});
}

/// Returns the options with the key mask and positions of the unsharded joint sequence.
LayerOptions make_global_options(const FunctionCall& call) {
  LayerOptions options = make_joint_options(call.case_);
  const at::Tensor& text_mask = call["text_mask"];
  const at::Tensor image_mask = text_mask.new_ones({text_mask.size(0), call["image"].size(1)});
  options.attention.key_mask = at::cat({text_mask, image_mask}, 1);
  options.attention.q_positions = options.attention.kv_positions =
      make_joint_positions(call).unsqueeze(0);
  return options;
}

/// Returns bool [batch_size, text_length] for right-padded prompts of random lengths.
at::Tensor make_prompt_mask(int64_t batch_size, int64_t text_length, uint64_t seed) {
  std::mt19937_64 generator(seed);
  at::Tensor mask = at::ones({batch_size, text_length}, at::kBool);
  for (int64_t b = 1; b < batch_size && text_length > 0; ++b) {
    mask[b].slice(0, 1 + static_cast<int64_t>(generator() % text_length)).fill_(false);
  }
  return mask;
}

/// Inputs and outputs are replicated, as under diffusers' context-parallel hooks. Each rank
/// computes a partial loss, so every gradient is a partial sum.
Signature make_joint_signature(const Case& c) {
  if (c.partition != Partition::balanced) {
    throw std::invalid_argument(
        std::format("partition must be balanced, got {}: the padding hook shards the inputs",
                    to_string(c.partition.value())));
  }
  if (const int64_t head_dim = c.sizes.at("head_dim"); head_dim % 2 != 0 || head_dim < 6) {
    throw std::invalid_argument(
        std::format("sizes.head_dim must be even and >= 6 for three RoPE axes, got {}", head_dim));
  }
  for (const auto& [name, size] : c.sizes) {
    if (size == 0) {
      throw std::invalid_argument(std::format("sizes.{} must be >= 1, got 0", name));
    }
  }
  const int64_t batch_size = c.sizes.at("batch");
  const int64_t image_length = c.sizes.at("rows") * c.sizes.at("columns");
  const int64_t text_length = c.sizes.at("text");
  const int64_t hidden_size = c.sizes.at("width");
  Signature signature = {
      {{"text", {batch_size, text_length, hidden_size}},
       {"image", {batch_size, image_length, hidden_size}},
       {.name = "text_mask",
        .shape = {batch_size, text_length},
        .make = std::bind_front(make_prompt_mask, batch_size, text_length)}},
      {{"text_out", replicated(), partial()}, {"image_out", replicated(), partial()}}};
  const LayerShape shape = {
      .kind = LayerKind::attention, .hidden_size = hidden_size, .qk_norm = true};
  const LayerOptions options = make_joint_options(c);
  const int64_t seq_len = text_length + image_length;
  signature.working_elements = count_working_elements(shape, options, batch_size, seq_len, seq_len);
  signature.inputs.append_range(make_weight_specs(shape, options, "text."));
  signature.inputs.append_range(make_weight_specs(shape, options, "image."));
  for (InputSpec& input : signature.inputs) {
    input.grad_placement = partial();
  }
  return signature;
}

NamedTensors run_eager_block(const FunctionCall& call) {
  const auto [text, image] = EagerLayer(get_weights(call), make_global_options(call))
                                 .apply_joint_attention(call["text"], call["image"]);
  return {{"text_out", text}, {"image_out", image}};
}

NamedTensors run_reference_block(const FunctionCall& call) {
  const auto make_input = [&](const std::string& stream) {
    const at::Tensor& x = call[stream];
    return LayerInput{.x = x,
                      .dout = call.case_.backward ? call.dout(stream + "_out", x) : at::Tensor()};
  };
  const LayerInput text = make_input("text");
  const LayerInput image = make_input("image");
  const JointResult result =
      joint_attention(text, image, get_weights(call), make_global_options(call));
  NamedTensors results = {{"text_out", result.text}, {"image_out", result.image}};
  for (const auto& [name, grad] : result.grads) {
    results[name + ".grad"] = grad;
  }
  return results;
}

NamedTensors run_sharded_block(const PaddingPlan& plan, const RankCall& call) {
  const LayerOptions options = make_joint_options(call.case_);
  const ModelFunction model = [&](const NamedTensors& padded) {
    const auto [text, image] = ShardedJointBlock(call, options, padded)
                                   .apply_joint_attention(padded.at("text"), padded.at("image"));
    return NamedTensors{{"text_out", text}, {"image_out", image}};
  };
  const at::Tensor angles =
      rope_angles(*options.attention.rope, make_joint_positions(call), options.head_dim)
          .to(call.device);
  return call_padded(model, plan, call.group,
                     {{"text", call["text"]},
                      {"image", call["image"]},
                      {"text_mask", call["text_mask"]},
                      {"text_angles", angles.slice(0, 0, call.size("text"))},
                      {"image_angles", angles.slice(0, call.size("text"))}});
}

}  // namespace

PaddingPlan make_joint_padding_plan() {
  PaddingPlan plan;
  for (const std::string stream : {"text", "image"}) {
    plan.inputs.push_back({stream, 1, stream});
    plan.inputs.push_back({stream + "_angles", 0, stream, Held::whole});
    plan.inputs.push_back({stream + "_mask", 1, stream, Held::whole, Fill::hidden});
    plan.outputs.push_back({stream + "_out", 1, stream});
  }
  return plan;
}

Equivalence make_joint_block(std::string name, const PaddingPlan& plan) {
  return {.name = std::move(name),
          .sizes = {{.name = "batch", .max = 3, .usual = 2},
                    {"text", 1, 17},
                    {"rows", 1, 5},
                    {"columns", 1, 5},
                    {"heads", 1, 3},
                    {"head_dim", 8, 16, 8},
                    {"width", 3, 16}},
          .signature = make_joint_signature,
          .single = run_eager_block,
          .sharded = std::bind_front(run_sharded_block, plan),
          .contract = {.dtypes = {at::kFloat, at::kBFloat16, at::kHalf},
                       .backward = true,
                       .thread_safe = true},
          .truth = run_reference_block};
}

}  // namespace shardcheck::strategies
