#pragma once

#include <optional>

namespace shardcheck {

/// The intermediate values that an implementation rounds to its compute dtype, besides its softmax
/// weights and results. The default covers every common attention implementation.
struct Precision {
  /// Scores, or a pre-scaled Q or K, are rounded to the compute dtype.
  bool rounds_scores = true;
  /// The number of accumulations in the compute dtype. The default covers a ring that rounds after
  /// every step on the case's mesh.
  std::optional<int> narrow_sums;
  /// fp32 matmuls round their operands to TF32. If false, a check on a GPU disables TF32.
  bool tf32 = false;

  bool operator==(const Precision&) const = default;
};

/// For flash-style kernels, and rings that merge in fp32.
inline constexpr Precision fp32_sums = {.rounds_scores = false, .narrow_sums = 0};

}  // namespace shardcheck
