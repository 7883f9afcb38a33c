"""Ulysses and ring attention in plain `torch.distributed`, for shards of any lengths.

Tensors are [batch, tokens, heads, head_dim], and `shard_lengths` has each rank's token count.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def split_evenly(total: int, part_count: int) -> list[int]:
    return [total // part_count + (part < total % part_count) for part in range(part_count)]


def ulysses_attention(
    q: Tensor, k: Tensor, v: Tensor, shard_lengths: list[int], group: dist.ProcessGroup
) -> Tensor:
    """Reshards from sequence to heads, attends, and back. Needs heads % world_size == 0."""
    world_size = len(shard_lengths)
    batch, local_len, heads, head_dim = q.shape
    local_splits = [local_len] * world_size
    # [world_size * local_len, 3, batch, local heads, head_dim]: one all-to-all for Q, K and V.
    qkv = torch.stack([q, k, v]).unflatten(3, (world_size, heads // world_size))
    send_buffer = qkv.permute(3, 2, 0, 1, 4, 5).flatten(0, 1).contiguous()
    global_qkv = send_buffer.new_empty(sum(shard_lengths), *send_buffer.shape[1:])
    dist.all_to_all_single(global_qkv, send_buffer, shard_lengths, local_splits, group=group)

    out = F.scaled_dot_product_attention(*global_qkv.permute(1, 2, 3, 0, 4))

    local_out = out.new_empty(world_size * local_len, batch, heads // world_size, head_dim)
    dist.all_to_all_single(
        local_out, out.permute(2, 0, 1, 3).contiguous(), local_splits, shard_lengths, group=group
    )
    return local_out.unflatten(0, (world_size, local_len)).permute(2, 1, 0, 3, 4).reshape(q.shape)


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, shard_lengths: list[int], group: dist.ProcessGroup
) -> Tensor:
    """Rotates K and V through the ranks, and merges each block with an online softmax."""
    rank, world_size = group.rank(), len(shard_lengths)
    next_rank, previous_rank = (rank + 1) % world_size, (rank - 1) % world_size
    block = torch.stack([k, v]).transpose(2, 3).contiguous()
    scaled_q = q.transpose(1, 2).float() * q.shape[-1] ** -0.5
    out = torch.zeros_like(scaled_q)
    lse = scaled_q.new_full((*scaled_q.shape[:3], 1), -torch.inf)
    for step in range(1, world_size + 1):
        works = []
        next_block = block.new_empty(*block.shape[:3], shard_lengths[rank - step], block.shape[4])
        if step < world_size:
            send = dist.P2POp(dist.isend, block, group=group, group_peer=next_rank)
            recv = dist.P2POp(dist.irecv, next_block, group=group, group_peer=previous_rank)
            works = dist.batch_isend_irecv([send, recv])
        if block.shape[3] > 0:
            keys, values = block.float()
            scores = scaled_q @ keys.mT
            merged_lse = torch.logaddexp(lse, scores.logsumexp(-1, keepdim=True))
            out = out * (lse - merged_lse).exp() + (scores - merged_lse).exp() @ values
            lse = merged_lse
        for work in works:
            work.wait()
        block = next_block
    return out.transpose(1, 2).to(q.dtype)
