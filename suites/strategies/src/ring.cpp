#include <shardcheck/strategies/gradient.h>
#include <shardcheck/strategies/ring.h>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>

#include <vector>

namespace shardcheck::strategies {
namespace {

std::vector<at::Tensor> split_kv(const ShardedQkv& qkv, const at::Tensor& kv) {
  return kv.split_with_sizes({qkv.k.size(-1), qkv.v.size(-1)}, -1);
}

}  // namespace

Partial Ring::attend(const Shard& /*x*/, const ShardedQkv& qkv) {
  const Partial result = run_forward_ring(qkv);
  return attach_attention_backward(result, qkv, [this, qkv, result](const at::Tensor& dout) {
    return run_backward_ring(qkv, result, dout);
  });
}

Partial Ring::run_forward_ring(const ShardedQkv& qkv) {
  const at::NoGradGuard no_grad;
  at::Tensor kv = at::cat({qkv.k, qkv.v}, -1);
  Partial result;
  for (int step = 0; step < qkv.get_world_size(); ++step) {
    const bool is_last = step + 1 == qkv.get_world_size();
    const PendingTransfer kv_transfer =
        is_last ? PendingTransfer() : start_ring_exchange(qkv, kv, step);
    const AttentionBlock block = get_step_block(qkv, kv, step);
    if (step == 0) {
      result = forward(block);
    } else if (!is_fully_masked(block)) {
      result = merge(result, forward(block));
    }
    kv = is_last ? kv : finish_ring_exchange(kv_transfer);
  }
  return result;
}

Qkv Ring::run_backward_ring(const ShardedQkv& qkv, const Partial& merged, const at::Tensor& dout) {
  const at::NoGradGuard no_grad;
  at::Tensor kv = at::cat({qkv.k, qkv.v}, -1);
  at::Tensor dq;
  PendingTransfer dkv_transfer;
  for (int step = 0; step < qkv.get_world_size(); ++step) {
    const bool is_last = step + 1 == qkv.get_world_size();
    const PendingTransfer kv_transfer =
        is_last ? PendingTransfer() : start_ring_exchange(qkv, kv, step);
    const AttentionBlock block = get_step_block(qkv, kv, step);
    at::Tensor dkv;
    if (step == 0) {
      const Qkv grads = backward(block, merged, dout);
      dq = grads.q;
      dkv = at::cat({grads.k, grads.v}, -1);
    } else if (is_fully_masked(block)) {
      dkv = finish_ring_exchange(dkv_transfer);
    } else {
      const Qkv grads = backward(block, merged, dout);
      dq.add_(grads.q);
      dkv = at::cat({grads.k, grads.v}, -1).add_(finish_ring_exchange(dkv_transfer));
    }
    // On the last step, this returns each block's gradient to its owner.
    dkv_transfer = start_ring_exchange(qkv, dkv, step);
    kv = is_last ? kv : finish_ring_exchange(kv_transfer);
  }
  const auto dkv = split_kv(qkv, finish_ring_exchange(dkv_transfer));
  return {dq, dkv[0], dkv[1]};
}

AttentionBlock Ring::get_step_block(const ShardedQkv& qkv, const at::Tensor& kv, int step) {
  const auto k_and_v = split_kv(qkv, kv);
  AttentionBlock block =
      qkv.make_block(k_and_v[0], k_and_v[1], qkv.kv_indices[get_ring_peer(qkv, -step)]);
  block.has_sinks = step == 0;
  return block;
}

PendingTransfer Ring::start_ring_exchange(const ShardedQkv& qkv, const at::Tensor& buffer,
                                          int step) {
  if (qkv.get_world_size() == 1) {
    return {.incoming = buffer};
  }
  // NCCL runs a rank's operations in order, and a send completes only after its receive starts.
  // If every rank sent first, the ring would deadlock.
  PendingTransfer transfer = allocate_transfer(qkv, buffer, step);
  if (qkv.get_rank() % 2 == 0) {
    transfer.start_send(qkv.group, get_ring_peer(qkv, 1));
    transfer.start_receive(qkv.group, get_ring_peer(qkv, -1));
  } else {
    transfer.start_receive(qkv.group, get_ring_peer(qkv, -1));
    transfer.start_send(qkv.group, get_ring_peer(qkv, 1));
  }
  return transfer;
}

at::Tensor Ring::finish_ring_exchange(const PendingTransfer& transfer) {
  return transfer.wait();
}

int Ring::get_ring_peer(const ShardedQkv& qkv, int offset) {
  const int world_size = qkv.get_world_size();
  return ((qkv.get_rank() + offset) % world_size + world_size) % world_size;
}

PendingTransfer Ring::allocate_transfer(const ShardedQkv& qkv, const at::Tensor& buffer, int step) {
  const int64_t kv_len = std::ssize(qkv.kv_indices[get_ring_peer(qkv, -step - 1)]);
  return {.outgoing = buffer.contiguous(),
          .incoming = buffer.new_empty({buffer.size(0), buffer.size(1), kv_len, buffer.size(3)})};
}

}  // namespace shardcheck::strategies
