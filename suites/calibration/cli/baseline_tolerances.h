#pragma once

#include <shardcheck/internal/plan.h>
#include <shardcheck/output.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardcheck::calibration {

/// out, LSE, dQ, dK and dV without padding, as 1-D fp64 tensors; undefined if not computed.
using FlatOutputs = std::vector<at::Tensor>;

FlatOutputs flatten_outputs(const ShardingPlan& plan, const Output& output);

/// Gathers and flattens the per-rank outputs. Returns nullopt if a shard has the wrong length.
std::optional<FlatOutputs> flatten_outputs(const ShardingPlan& plan,
                                           std::span<const Output> rank_outputs);

/// The operands of a baseline tolerance, all computed from the same N(0, 1) inputs in bf16.
struct BaselineOperands {
  FlatOutputs actual;
  FlatOutputs reference;
  /// Eager attention in bf16.
  FlatOutputs eager;
  /// The implementation on one rank.
  FlatOutputs unsharded;
  bool is_gqa = false;
};

/// The tolerance of another library's tests.
struct BaselineTolerance {
  std::string name;
  bool (*passes)(const BaselineOperands& results, size_t tensor_index);
};

std::vector<BaselineTolerance> list_baseline_tolerances();

}  // namespace shardcheck::calibration
