#pragma once

#include <shardcheck/strategies/strategy.h>

#include <cstdint>

namespace shardcheck::strategies {

/// Ring attention: queries stay local, and each rank's KV block circulates through all ranks. The
/// transfer of the next block overlaps the computation of the current one, and partial results are
/// merged by LSE. In backward the blocks circulate again, each followed by its gradient.
class Ring : public Strategy {
 public:
  Partial attend(const Shard& x, const ShardedQkv& qkv) override;

  /// Runs the forward pass in the accumulation dtype, outside autograd.
  virtual Partial run_forward_ring(const ShardedQkv& qkv);
  /// Returns the local dQ, dK and dV. `merged` is the result of `run_forward_ring`.
  virtual Qkv run_backward_ring(const ShardedQkv& qkv, const Partial& merged,
                                const at::Tensor& dout);

  /// Returns the block for `step`. `kv` is K and V of rank - `step`, concatenated on the last axis.
  virtual AttentionBlock get_step_block(const ShardedQkv& qkv, const at::Tensor& kv, int step);
  /// Starts sending `buffer`, the KV or dKV of `step`, to the next rank, and receiving the buffer
  /// of `step + 1` from the previous rank.
  virtual PendingTransfer start_ring_exchange(const ShardedQkv& qkv, const at::Tensor& buffer,
                                              int step);
  /// Waits for `transfer` and returns the received buffer.
  virtual at::Tensor finish_ring_exchange(const PendingTransfer& transfer);

 protected:
  /// Returns (rank + `offset`) modulo the world size. `offset` may be negative.
  static int get_ring_peer(const ShardedQkv& qkv, int offset);
  /// Allocates the buffers for `start_ring_exchange` without starting communication.
  static PendingTransfer allocate_transfer(const ShardedQkv& qkv, const at::Tensor& buffer,
                                           int step);
};

}  // namespace shardcheck::strategies
