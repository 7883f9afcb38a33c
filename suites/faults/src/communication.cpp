#include "registry.h"

#include <algorithm>

namespace shardcheck::faults {
namespace {

struct MissingWait : Ring {
  at::Tensor finish_ring_exchange(const PendingTransfer& transfer) override {
    return transfer.incoming;
  }
};

/// Zeroes the send buffer for reuse before the send completes.
struct SendBufferReused : Ring {
  PendingTransfer start_ring_exchange(const ShardedQkv& qkv, const at::Tensor& buffer,
                                      int step) override {
    const PendingTransfer transfer = Ring::start_ring_exchange(qkv, buffer.clone(), step);
    transfer.outgoing.zero_();
    return transfer;
  }
};

/// Passes on Gloo and MPI, where a pending send does not block later operations.
struct AllSendFirst : Ring {
  PendingTransfer start_ring_exchange(const ShardedQkv& qkv, const at::Tensor& buffer,
                                      int step) override {
    PendingTransfer transfer = allocate_transfer(qkv, buffer, step);
    transfer.start_send(qkv.group, get_ring_peer(qkv, 1));
    transfer.start_receive(qkv.group, get_ring_peer(qkv, -1));
    return transfer;
  }
};

/// Stops forwarding once its remaining blocks are causally masked, though other ranks need them.
struct SkipsMaskedSteps : Ring {
  PendingTransfer start_ring_exchange(const ShardedQkv& qkv, const at::Tensor& buffer,
                                      int step) override {
    if (step < qkv.get_rank()) {
      return Ring::start_ring_exchange(qkv, buffer, step);
    }
    return {.incoming = allocate_transfer(qkv, buffer, step).incoming.zero_()};
  }
};

/// Only ranks with shard padding join the all-reduce of the padding count.
struct CollectiveOnSomeRanks : UlyssesPadded {
  ShardSizes exchange_shard_sizes(const Shard& x, const ShardedQkv& qkv) override {
    const ShardSizes token_counts = UlyssesPadded::exchange_shard_sizes(x, qkv);
    const int64_t padding_count = std::ranges::max(token_counts.q) - token_counts.q[qkv.get_rank()];
    if (padding_count > 0) {
      std::vector total = {qkv.q.new_full({1}, padding_count, at::kLong)};
      qkv.group->allreduce(total)->wait();
    }
    return token_counts;
  }
};

struct NoExchange : Ulysses {
  Partial attend(const Shard& /*x*/, const ShardedQkv& qkv) override {
    return {attend_locally(qkv.make_block(qkv.k, qkv.v, qkv.kv_indices[qkv.get_rank()])).out};
  }
};

struct RingStopsEarly : Ring {
  AttentionBlock get_step_block(const ShardedQkv& qkv, const at::Tensor& kv, int step) override {
    AttentionBlock block = Ring::get_step_block(qkv, kv, step);
    if (step > 0 && step + 1 == qkv.get_world_size()) {
      std::ranges::fill(block.kv_indices, padding_index);
    }
    return block;
  }
};

struct HybridWithoutRing : Hybrid {
  at::Tensor attend_heads(const Shard& /*x*/, const AttentionBlock& block) override {
    return attend_locally(block).out;
  }
};

}  // namespace

void add_communication_faults(FaultRegistry& registry) {
  registry.set_kind("Missing wait");
  registry.add<MissingWait>("missing-wait", "reads a KV block without waiting for its receive",
                            {.cause = "stray-nan"});
  registry.add<SendBufferReused>("send-buffer-reused", "zeroes a buffer while its send is pending",
                                 {.verdict = Verdict::misuse});

  registry.set_kind("Collective mismatch or hang");
  registry.add<AllSendFirst>("all-send-first", "every rank sends before it receives, unbatched",
                             {.verdict = Verdict::deadlock});
  registry.add<SkipsMaskedSteps>("skips-masked-steps",
                                 "stops communicating once its remaining blocks are masked",
                                 {.verdict = Verdict::deadlock}, {.masks = {MaskKind::causal}});
  registry.add<CollectiveOnSomeRanks>("collective-on-some-ranks",
                                      "only ranks with padding join an all-reduce",
                                      {.verdict = Verdict::misuse});

  registry.set_kind("Exchange missing");
  registry.add<NoExchange>("no-exchange", "each rank attends to its local keys only",
                           {.cause = "own-keys-only"});
  registry.add<RingStopsEarly>("ring-stops-early", "skips the ring's last block",
                               {.cause = "misses-keys"});
  registry.add<HybridWithoutRing>("hybrid-without-ring", "exchanges along the Ulysses axis only",
                                  {.cause = "misses-keys"}, {.mesh_axes = {"ring", "ulysses"}});
}

}  // namespace shardcheck::faults
