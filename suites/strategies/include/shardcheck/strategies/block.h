#pragma once

#include <shardcheck/distributed/partition.h>
#include <shardcheck/reference/problem.h>
#include <shardcheck/strategies/kernel.h>

#include <cstdint>
#include <memory>

namespace shardcheck::strategies {

/// The subset of queries, keys and heads that a rank computes in one step.
struct AttentionBlock : Qkv {
  /// Defines the masks and scores.
  std::shared_ptr<const Problem> problem;
  /// The global index of each token of Q, and of K and V. The indices need not be sorted.
  IndexMap q_indices;
  IndexMap kv_indices;
  /// The global index of the block's first query head.
  int64_t first_head = 0;
  /// Whether to add the attention sinks. Must be true for exactly one block of each query.
  bool has_sinks = true;
};

/// Returns true if the token indices alone show that no query of `block` attends to any key.
bool is_fully_masked(const AttentionBlock& block);

/// Returns the score options of `block` with the smallest sufficient mask: none if the block is
/// unmasked or causal, one row if all queries attend to the same keys. The mask rows of padding
/// queries are unspecified.
ScoreOptions make_score_options(const AttentionBlock& block);

/// Computes attention for `block`. If that needs a score or mask matrix, the queries are processed
/// in chunks, each against only the key range that it attends to.
Partial compute_block_forward(const AttentionBlock& block);

/// Computes the block's terms of dQ, dK and dV. `merged` is the forward result over all blocks.
Qkv compute_block_backward(const AttentionBlock& block, const Partial& merged,
                           const at::Tensor& dout);

}  // namespace shardcheck::strategies
