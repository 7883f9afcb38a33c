#pragma once

#include <shardcheck/strategies/exchange.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace shardcheck::strategies {

/// Each rank's token count in Q, and in K and V.
struct ShardSizes {
  SplitSizes q, kv;
};

/// Exchanges shard sizes once per request, for all its layers and steps.
///
/// The cache key is the request ID, which is identical on every rank, so all ranks hit or all miss.
/// The local shape is not a safe key: from 9 to 10 tokens on 2 ranks, rank 0 still has 5 and would
/// skip the all-gather that rank 1 enters.
class ShapeCache {
 public:
  ShapeCache() = default;
  /// Creates an empty cache, so that ranks never share buffers.
  ShapeCache(const ShapeCache& /*other*/) {}
  ShapeCache& operator=(const ShapeCache&) = delete;

  /// Returns every rank's sizes, given the local `q_len` and `kv_len`. `group` communicates on
  /// `device`. Throws std::invalid_argument if the lengths or `group` change within `request`.
  const ShardSizes& get(int64_t request, const ProcessGroupPtr& group, int64_t q_len,
                        int64_t kv_len, at::Device device);

 private:
  void gather_sizes(const ProcessGroupPtr& group, int64_t q_len, int64_t kv_len, at::Device device);

  std::optional<int64_t> request_;
  ProcessGroupPtr group_;
  ShardSizes sizes_;
  /// int64 [2] and [2 * world_size], allocated once.
  at::Tensor send_buffer_;
  at::Tensor receive_buffer_;
};

}  // namespace shardcheck::strategies
