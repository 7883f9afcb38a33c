#pragma once

#include <shardcheck/reference/problem.h>

#include "cpu/rope_kernel.h"
#include "cpu/simd/copy.h"
#include "problem/operands.h"

#include <cstdint>
#include <optional>

// The tiled kernel. Its units of work, from large to small:
//
//   task    one KV head of one sequence, with its query heads (kv_loader.h)
//   block   queries of one head, which one thread runs forward and then backward (query_block.h)
//   tile    the keys that a block keeps in cache at a time; fully masked tiles are skipped
//   panel   the queries of a block that occupy adjacent SIMD lanes (simd/tile.h)
namespace shardcheck::cpu {

constexpr int64_t queries_per_block = 128;
constexpr int64_t keys_per_tile = 96;

/// Empty without RoPE.
using OptionalRotation = std::optional<detail::RopeRotation>;

/// The state that all tasks of one attention call share.
struct KernelContext {
  const Problem& problem;
  detail::InputViews inputs;
  detail::OutputViews outputs;
  OptionalRotation q_rotation = detail::make_rotation(problem, /*is_kv=*/false);
  OptionalRotation kv_rotation = detail::make_rotation(problem, /*is_kv=*/true);
  /// Each query's term of dsinks, in the shape of the LSE. Empty if dsinks is not requested.
  detail::StridedView sink_gradients;

  int64_t get_head_dim() const { return problem.get_shape().head_dim; }
  int64_t get_v_head_dim() const { return problem.get_shape().v_head_dim; }
  int64_t get_group_size() const {
    return problem.get_shape().heads / problem.get_shape().kv_heads;
  }
};

/// Applies `rotation`, if set, in place to `x`, which contains `rows` of Q, K or a gradient.
inline void apply_optional_rotation(const OptionalRotation& rotation,
                                    const simd::RowSelection& rows,
                                    detail::RotationDirection direction, simd::Matrix x) {
  if (rotation) {
    rotation->apply_rotation(rows, direction, x);
  }
}

}  // namespace shardcheck::cpu
