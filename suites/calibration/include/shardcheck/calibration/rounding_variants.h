#pragma once

#include <shardcheck/internal/inputs.h>
#include <shardcheck/internal/plan.h>
#include <shardcheck/output.h>
#include <shardcheck/reference/precision.h>

#include <string>
#include <vector>

namespace shardcheck::calibration {

enum class KernelKind {
  eager,           ///< Scores and weights in the compute dtype, softmax in fp32, autograd.
  naive,           ///< The entire softmax in the compute dtype, autograd.
  flash,           ///< Scores in fp32, weights rounded before each matmul, custom backward.
  libtorch_flash,  ///< LibTorch's fused CPU kernel and its backward.
  libtorch_math,   ///< LibTorch's unfused attention.
};

/// How the partial results of the ranks' KV blocks are merged.
enum class MergeKind {
  none,           ///< All keys are one block.
  fp32,           ///< A ring that accumulates in fp32.
  low_precision,  ///< A ring that rounds its accumulators to the compute dtype after each step.
};

/// A correct attention implementation with a specific rounding behavior; any mismatch is a false
/// positive. It reproduces a sharded implementation's arithmetic block by block, without a mesh.
struct RoundingVariant {
  std::string name;
  KernelKind kernel = KernelKind::flash;
  MergeKind merge = MergeKind::none;
  /// Q is multiplied by the scale, and rounded, before its product with K.
  bool prescales_q = false;
  /// RoPE's cos, sin and products use the compute dtype. Angles are always fp32.
  bool low_precision_rope = false;
};

std::vector<RoundingVariant> list_variants();
/// Returns the variant called `name`. Throws std::invalid_argument if there is none.
RoundingVariant find_variant(const std::string& name);

/// Returns whether the kernel of `variant` supports the shapes and options of `plan`.
bool supports_plan(const RoundingVariant& variant, const ShardingPlan& plan);

/// Returns the strictest precision profile that `variant` satisfies on `plan`.
Precision get_declared_precision(const RoundingVariant& variant, const ShardingPlan& plan);

/// Computes the global outputs in the case's layout, with gradients if `Case::backward` is set.
Output compute_attention(const RoundingVariant& variant, const ShardingPlan& plan,
                         const GlobalInputs& inputs);

}  // namespace shardcheck::calibration
