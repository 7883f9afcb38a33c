#pragma once

#include <shardcheck/shard.h>
#include <shardcheck/strategies/block.h>
#include <shardcheck/strategies/exchange.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace shardcheck::strategies {

/// The local Q, K and V of an attention whose sequence is sharded over `group`.
struct ShardedQkv : Qkv {
  ProcessGroupPtr group;
  std::shared_ptr<const Problem> problem;
  /// The global token indices of each rank of `group`.
  std::vector<IndexMap> q_indices;
  std::vector<IndexMap> kv_indices;
  /// The global index of the first local query head.
  int64_t first_head = 0;

  int get_rank() const { return group->getRank(); }
  int get_world_size() const { return group->getSize(); }

  /// Pairs the local queries with `k` and `v`, whose global token indices are `indices`.
  AttentionBlock make_block(const at::Tensor& k, const at::Tensor& v, IndexMap indices) const;
};

/// Concatenates `maps` in rank order, which is the token order after an all-gather.
IndexMap concatenate_index_maps(const std::vector<IndexMap>& maps);
SplitSizes get_shard_sizes(const std::vector<IndexMap>& maps);

/// RoPE positions of the local tokens: int64 [batch, seq_len, axes].
struct Positions {
  at::Tensor q, kv;
};

/// Base class of the strategies: an `AttentionFunction` whose steps are virtual functions, so a
/// variant overrides one step. An instance belongs to one rank and must outlive the backward pass
/// of its calls.
///
///     struct MyRing : strategies::Ring {
///       Partial merge(const Partial& a, const Partial& b) override { return my_merge(a, b); }
///     };
///     check({.name = "my-ring", .function = MyRing(), .contract = everything()});
class Strategy {
 public:
  virtual ~Strategy() = default;

  /// Calls the steps from `load` to `store`, in declaration order.
  Output operator()(const Shard& x);

  /// Views the inputs of any layout as [batch, heads, seq_len, head_dim].
  virtual ShardedQkv load(const Shard& x);
  /// Returns the global RoPE positions of the local tokens.
  virtual Positions positions(const Shard& x);
  /// Computes the RoPE angles of `positions`: [batch, seq_len, pairs].
  virtual at::Tensor angles(const Shard& x, const at::Tensor& positions);
  /// Shards replicated queries evenly over the ranks, so that each is computed once.
  virtual void share_queries(const Shard& x, ShardedQkv& qkv);
  /// Shards replicated keys and values evenly over the ranks, so that each is counted once.
  virtual void share_keys(const Shard& x, ShardedQkv& qkv);
  /// Computes attention of the local queries over all ranks' keys. `out` has the dtype of Q and is
  /// differentiable; `lse` may be undefined.
  virtual Partial attend(const Shard& x, const ShardedQkv& qkv) = 0;
  /// All-gathers the results of the queries that `share_queries` sharded.
  virtual Partial restore_queries(const Shard& x, const Partial& result);
  /// Converts `result` to the caller's layout.
  virtual Output store(const Shard& x, const Partial& result);

  /// The local primitives of `attend`. They default to `compute_block_forward`,
  /// `compute_block_backward` and `merge_partials`.
  virtual Partial forward(const AttentionBlock& block);
  virtual Qkv backward(const AttentionBlock& block, const Partial& merged, const at::Tensor& dout);
  virtual Partial merge(const Partial& a, const Partial& b);

  /// Runs `forward` with `backward` as its gradient. `block` must contain all keys.
  Partial attend_locally(const AttentionBlock& block);
};

}  // namespace shardcheck::strategies
