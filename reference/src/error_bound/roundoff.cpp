#include "error_bound/roundoff.h"

#include "common/check_argument.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <stdexcept>

namespace shardcheck {

double get_unit_roundoff(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBFloat16:
      return 0x1p-8;
    case at::kHalf:
      return 0x1p-11;
    case at::kFloat:
      return 0x1p-24;
    case at::kDouble:
      return 0x1p-53;
    default:
      throw std::invalid_argument(
          std::format("dtype must be bf16, fp16, fp32 or fp64, got {}", c10::toString(dtype)));
  }
}

namespace error_bound {

Roundoff::Roundoff(const NumericsConfig& numerics, const AttentionShape& shape)
    : precision_(numerics.precision),
      world_size_(numerics.world_size),
      group_size_(shape.heads / shape.kv_heads) {
  const int narrow_sums = precision_.narrow_sums.value_or(0);
  detail::check_argument(narrow_sums >= 0, "precision.narrow_sums must be >= 0, got {}",
                         narrow_sums);
  const at::ScalarType dtype = numerics.dtype;
  const bool is_16_bit = dtype == at::kBFloat16 || dtype == at::kHalf;
  // In fp64, the reference has as much rounding error as the implementation.
  compute = square(get_unit_roundoff(dtype)) * (dtype == at::kDouble ? 4 : 1);
  accumulator = is_16_bit ? square(get_unit_roundoff(at::kFloat)) : compute;
  score = precision_.rounds_scores ? compute : 0;
  if (precision_.tf32 && dtype == at::kFloat) {
    // TF32 keeps 11 bits, and tensor cores may truncate to them instead of rounding.
    compute = score = square(0x1p-10);
  }
  dot = (std::max(shape.head_dim, shape.v_head_dim) / 4.0 + 2) * accumulator;
  tanh = is_16_bit ? 0x1p-22 : 8 * accumulator;
  fast_math = is_16_bit ? 0x1p-26 : 0;
  underflow = dtype == at::kHalf ? 0x1p-25 : 0x1p-126;
}

double Roundoff::count_rounded_sums(OutputKind kind, int64_t token_count) const {
  if (precision_.narrow_sums) {
    return *precision_.narrow_sums;
  }
  // Ring attention rounds once per rank, and LibTorch's CPU backward once per tile.
  const double ring_step_count = std::max(8, world_size_);
  if (is_kv_gradient(kind)) {
    return std::max(ring_step_count, group_size_ * std::ceil(token_count / 256.0));
  }
  return kind == OutputKind::dq ? std::max(ring_step_count, std::ceil(token_count / 512.0))
                                : ring_step_count;
}

double Roundoff::get_sum_variance(double rounded_sum_count, double term_count) const {
  return (2 + rounded_sum_count / 2) * compute + (term_count / 4 + 8) * accumulator;
}

double Roundoff::compute_underflow_variance(double rounded_sum_count, int64_t head_dim) const {
  // Kernels flush tiny intermediate values to zero, so values below 1e-30 are treated as zero.
  return (2 + rounded_sum_count) * head_dim * square(underflow) + square(1e-30);
}

double Roundoff::get_merge_variance(double lse) const {
  return std::max(8, world_size_) * accumulator * (1 + square(lse));
}

double compute_score_lower_bound(double lse, int64_t key_count) {
  return std::max({0.0, -lse, lse - std::log(std::max<int64_t>(key_count, 1))});
}

}  // namespace error_bound
}  // namespace shardcheck
