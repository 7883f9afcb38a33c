#pragma once

#include <shardcheck/reference/named_tensors.h>
#include <shardcheck/strategies/exchange.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace shardcheck::strategies {

/// The per-rank function of a model that requires equal shards and applies a key mask.
using ModelFunction = std::function<NamedTensors(const NamedTensors&)>;

/// Whether the caller and the model each see a global tensor or a local shard.
enum class Held {
  split,  ///< Global for the caller, local for the model.
  whole,  ///< Global for both, such as the key axis of a mask.
  shard,  ///< Local for both. Requires `PaddingPlan::shard_sizes`.
};

/// The padding value. A floating-point mask is additive.
enum class Fill {
  zero,
  one,       ///< For a cosine table.
  no_token,  ///< -1, for token indices.
  hidden,    ///< A mask's key axis: false, 0 or -inf.
  visible,   ///< A mask's query axis: true, 1 or 0.0, since a fully masked row can be NaN.
};

/// A sequence axis of a named tensor. A tensor may have several.
struct TokenAxis {
  std::string tensor;
  /// Negative values count from the end.
  int64_t axis = 0;
  /// Sequences, such as "text" and "image", are padded and sharded independently.
  std::string sequence = "tokens";
  Held held = Held::split;
  Fill fill = Fill::zero;
};

/// Tensors that are not listed pass through unchanged.
struct PaddingPlan {
  std::vector<TokenAxis> inputs;
  std::vector<TokenAxis> outputs;
  /// The shard sizes of sequences that are already sharded; each shard is padded at its end. Any
  /// other sequence is padded at its end to a multiple of the world size.
  std::map<std::string, SplitSizes> shard_sizes;
};

/// Calls `model` on equal shards: pads and shards the inputs, then gathers and trims the outputs.
/// Valid tokens keep their order and their entries in every mask and table. Differentiable.
///
/// If a sequence needs padding and `inputs` omits its mask (the tensor with `Fill::hidden`), the
/// model gets a boolean mask, with size 1 on the other axes up to `axis`. Throws
/// std::invalid_argument if the tensors do not match `plan`.
///
///     PaddingPlan plan = {
///         .inputs = {{"x", 1}, {"angles", 0},
///                    {.tensor = "mask", .axis = 1, .held = Held::whole, .fill = Fill::hidden}},
///         .outputs = {{"y", 1}}};
///     at::Tensor y = call_padded(model, plan, group, {{"x", x}, {"angles", angles}}).at("y");
NamedTensors call_padded(const ModelFunction& model, const PaddingPlan& plan,
                         const ProcessGroupPtr& group, NamedTensors inputs);

}  // namespace shardcheck::strategies
