#pragma once

#include <shardcheck/strategies/shape_cache.h>
#include <shardcheck/strategies/strategy.h>

#include <cstdint>

namespace shardcheck::strategies {

/// Ulysses sequence parallelism: an all-to-all reshards from tokens to heads, each rank attends
/// over the full sequence for its heads, and a second all-to-all reshards the output back. Token
/// and head shards may have any size, including 0.
class Ulysses : public Strategy {
 public:
  Partial attend(const Shard& x, const ShardedQkv& qkv) override;

  /// Returns every rank's token counts. Communicates once per request.
  virtual ShardSizes exchange_shard_sizes(const Shard& x, const ShardedQkv& qkv);
  /// Repeats the KV heads if there are too few GQA groups to balance the ranks. A GQA group, one KV
  /// head with its query heads, is never split across ranks.
  virtual Qkv repeat_kv_heads(const ShardedQkv& qkv);
  /// Reshards `local` from `token_counts` tokens per rank to `kv_head_counts` KV heads per rank.
  virtual Qkv scatter_heads(const Qkv& local, const ProcessGroupPtr& group,
                            const ShardSizes& token_counts, const SplitSizes& kv_head_counts);
  /// Computes attention over the full sequence for the local heads.
  virtual at::Tensor attend_heads(const Shard& x, const AttentionBlock& block);
  /// Reshards `out` from `head_counts` heads per rank to `token_counts` tokens per rank.
  virtual at::Tensor gather_heads(const at::Tensor& out, const ProcessGroupPtr& group,
                                  const SplitSizes& token_counts, const SplitSizes& head_counts);

 protected:
  /// Runs the steps from `repeat_kv_heads` to `gather_heads`.
  at::Tensor attend_by_heads(const Shard& x, const ShardedQkv& qkv, const ShardSizes& token_counts);

 private:
  ShapeCache cache_;
};

}  // namespace shardcheck::strategies
