#pragma once

#include <shardcheck/strategies/ring.h>
#include <shardcheck/strategies/ulysses.h>

namespace shardcheck::strategies {

/// Ulysses along one mesh axis, with ring attention along the other as its local attention.
/// Ulysses uses the axis named "ulysses", or else the last axis not named "ring".
///
/// A mesh without exactly two axes is flattened. A single axis named "ring" or "ulysses" selects
/// that algorithm; otherwise Ulysses runs if the world size divides `heads`, and the ring if not.
class Hybrid : public Ulysses {
 public:
  Partial attend(const Shard& x, const ShardedQkv& qkv) override;
  at::Tensor attend_heads(const Shard& x, const AttentionBlock& block) override;

 private:
  Ring ring_;
  /// The ring's group and token indices for the current call. Empty unless the mesh has two axes.
  ShardedQkv ring_layout_;
};

}  // namespace shardcheck::strategies
