#pragma once

#include "cpu/simd/tile.h"

#include <cstdint>

// Steps of the softmax and of its gradient, on a tile whose columns are queries.
namespace shardcheck::simd {

/// Applies the softcap in place. `derivatives`, unless null, receives a tile of its derivatives.
void apply_softcap(const Tile& scores, double softcap, double* derivatives);

/// Adds `bias`, in the tile's shape. A bias of -inf masks even a NaN score.
void add_bias(const Tile& scores, const double* bias);

/// Sets scores to -inf outside each query's keys [begin, end). Row 0 is key `first_key`.
void mask_outside_range(const Tile& scores, int64_t first_key, const PerQuery& begin,
                        const PerQuery& end);

/// The state of the online softmax over the keys processed so far.
struct OnlineSoftmaxState {
  PerQuery max;
  /// The sum of exp(score - max).
  PerQuery sum;
  /// The factor on earlier weights from the last tile's update of `max`.
  PerQuery rescale;
};

/// Updates `state` with a tile, and replaces its scores by exp(score - state.max).
void accumulate_weights(const Tile& scores, OnlineSoftmaxState& state);

/// Replaces `values`, which must not exceed `max`, by exp(value - max).
void exponentiate_tile(const Tile& values, const PerQuery& max);

/// Multiplies each column by its factor.
void scale_columns(const Tile& tile, const double* factors);

/// Writes the dot product of each column of `a` with the same column of `b` to `dots`.
void dot_columns(const Tile& a, const double* b, PerQuery& dots);

/// Sets `weights` to `unscaled` times each column's factor, and replaces the weight gradients in
/// `gradients` by the score gradients, weights * (gradients - delta).
void softmax_backward(const Tile& gradients, const double* unscaled, const double* factors,
                      const PerQuery& delta, double* weights);

}  // namespace shardcheck::simd
