#pragma once

#include <shardcheck/strategies/strategy.h>

namespace shardcheck::strategies {

/// Every rank all-gathers K and V and attends to them with its local queries. The backward pass
/// reduce-scatters dK and dV.
class AllGather : public Strategy {
 public:
  Partial attend(const Shard& x, const ShardedQkv& qkv) override;

  /// All-gathers `kv`, the local K and V concatenated on the last axis, in rank order.
  virtual at::Tensor gather_kv(const ShardedQkv& qkv, const at::Tensor& kv);
};

}  // namespace shardcheck::strategies
