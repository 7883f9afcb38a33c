#pragma once

#include <shardcheck/reference/problem.h>

#include <string_view>
#include <vector>

// Validation of attention options. Each check_* function throws std::invalid_argument.
namespace shardcheck::detail {

void check_shape(const AttentionShape& shape);

/// Checks all options except the lengths, which `resolve_lengths` has resolved to `q` and `kv`.
void check_options(const AttentionShape& shape, const AttentionOptions& options,
                   const SequenceLayout& q, const SequenceLayout& kv);

void check_rope(const Rope& rope, int64_t head_dim);

/// Checks that `positions` is int64 [batch or 1, seq_len, axes].
void check_positions(const at::Tensor& positions, const Rope& rope, int64_t batch, int64_t seq_len,
                     std::string_view argument);

/// Returns the number of position coordinates of each token.
inline int64_t get_position_axis_count(const Rope& rope) {
  return rope.axes.empty() ? 1 : std::ssize(rope.axes);
}

/// Returns the number of rotated channels for each position axis.
inline std::vector<int64_t> get_axis_channels(const Rope& rope, int64_t head_dim) {
  return rope.axes.empty() ? std::vector{rope.rotary_dim > 0 ? rope.rotary_dim : head_dim}
                           : rope.axes;
}

}  // namespace shardcheck::detail
