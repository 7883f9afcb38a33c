#include <shardcheck/calibration/rounding_variants.h>

#include <format>
#include <stdexcept>

namespace shardcheck::calibration {

std::vector<RoundingVariant> list_variants() {
  using enum KernelKind;
  using enum MergeKind;
  return {
      {.name = "eager", .kernel = eager, .low_precision_rope = true},
      {.name = "eager-prescaled", .kernel = eager, .prescales_q = true},
      {.name = "naive", .kernel = naive, .low_precision_rope = true},
      {.name = "flash"},
      {.name = "flash-prescaled", .prescales_q = true, .low_precision_rope = true},
      {.name = "libtorch-flash", .kernel = libtorch_flash, .low_precision_rope = true},
      {.name = "libtorch-math", .kernel = libtorch_math},
      {.name = "ring", .merge = fp32, .low_precision_rope = true},
      {.name = "ring-narrow", .merge = low_precision},
      {.name = "ring-eager", .kernel = eager, .merge = fp32},
      {.name = "ring-eager-narrow",
       .kernel = eager,
       .merge = low_precision,
       .low_precision_rope = true},
      {.name = "ring-libtorch", .kernel = libtorch_flash, .merge = low_precision},
  };
}

RoundingVariant find_variant(const std::string& name) {
  for (const RoundingVariant& variant : list_variants()) {
    if (variant.name == name) {
      return variant;
    }
  }
  throw std::invalid_argument(std::format("variant must name a rounding variant, got '{}'", name));
}

bool supports_plan(const RoundingVariant& variant, const ShardingPlan& plan) {
  const AttentionShape& shape = plan.problem.get_shape();
  const bool is_libtorch =
      variant.kernel == KernelKind::libtorch_flash || variant.kernel == KernelKind::libtorch_math;
  return shape.q_rows > 0 && shape.kv_rows > 0 && !(is_libtorch && plan.case_.softcap) &&
         (variant.kernel != KernelKind::libtorch_flash || shape.head_dim == shape.v_head_dim);
}

Precision get_declared_precision(const RoundingVariant& variant, const ShardingPlan& plan) {
  // LibTorch's fused backward accumulates in the compute dtype, as does autograd when it sums
  // a ring's gradients.
  if (variant.kernel == KernelKind::libtorch_flash || variant.kernel == KernelKind::naive) {
    return {};
  }
  const bool is_eager = variant.kernel == KernelKind::eager;
  const bool has_low_precision_sums =
      variant.merge == MergeKind::low_precision || (is_eager && variant.merge != MergeKind::none);
  return {.rounds_scores = is_eager || variant.prescales_q,
          .narrow_sums = has_low_precision_sums ? plan.get_world_size() : 0};
}

}  // namespace shardcheck::calibration
