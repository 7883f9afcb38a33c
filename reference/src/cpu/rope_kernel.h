#pragma once

#include <shardcheck/reference/problem.h>

#include "cpu/simd/copy.h"
#include "cpu/simd/rope.h"
#include "tensor/strided_view.h"

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace shardcheck::detail {

enum class RotationDirection { forward, backward };

/// RoPE for the tokens of one tensor. Cosines and sines are computed on demand, since a table for a
/// million tokens would take a gigabyte.
class RopeRotation {
 public:
  /// `positions` is int64 [batch or 1, seq_len, axes].
  RopeRotation(const Rope& rope, const at::Tensor& positions, int64_t head_dim);

  /// Rotates `x`, which contains `rows` of one head, in place.
  void apply_rotation(const simd::RowSelection& rows, RotationDirection direction,
                      simd::Matrix x) const;

  /// Rotates `src` into the fp64 `dst`. Both are [batch, seq_len, heads, head_dim].
  void apply_rotation(const StridedView& src, RotationDirection direction,
                      const StridedView& dst) const;

  int64_t get_pair_count() const { return pair_count_; }
  double compute_angle(int64_t batch, int64_t token, int64_t pair) const;

 private:
  simd::RopeParams make_params(RotationDirection direction) const;
  const int64_t* get_position(int64_t batch, int64_t token) const;

  /// Contiguous, on the CPU.
  at::Tensor positions_;
  const int64_t* first_position_;
  /// In tokens; 0 if the positions are broadcast over the batch.
  int64_t batch_stride_;
  int64_t axis_count_;
  int64_t pair_count_ = 0;
  RopePairing pairing_;
  double amplitude_;
  /// In the format of simd::RopeParams::frequencies.
  std::vector<double> frequencies_;
};

/// Returns the rotation of K if `is_kv`, otherwise of Q; std::nullopt without RoPE.
std::optional<RopeRotation> make_rotation(const Problem& problem, bool is_kv);

}  // namespace shardcheck::detail
