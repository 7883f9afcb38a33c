#pragma once

#include <shardcheck/strategies/strategy.h>

#include <vector>

namespace shardcheck::strategies {

/// Replicated queries over a sharded KV cache, forward only. Each rank attends to its local keys,
/// and the ranks exchange the small partial results instead of the cache. All ranks merge them in
/// the same order, so their outputs are bitwise identical.
class Decode : public Strategy {
 public:
  /// Throws std::invalid_argument unless the case has `replicate_q=true` and `backward=false`.
  Partial attend(const Shard& x, const ShardedQkv& qkv) override;

  /// All-gathers the `local` partial result of every rank of `group`, in rank order.
  virtual std::vector<Partial> gather_partials(const ProcessGroupPtr& group, const Partial& local);

  /// Leaves the queries replicated, because every rank needs all of them.
  void share_queries(const Shard& /*x*/, ShardedQkv& /*qkv*/) override {}
  Partial restore_queries(const Shard& /*x*/, const Partial& result) override { return result; }
};

}  // namespace shardcheck::strategies
