"""Correct and faulty sharded attention functions, which the tests and the command load."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F

import shardcheck


def attend(q, k, v, mask=None):
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, shard):
        return funcol.all_gather_tensor(shard.contiguous(), 1, dist.group.WORLD) + 0

    @staticmethod
    def backward(ctx, grad):
        return funcol.reduce_scatter_tensor(grad.contiguous(), "sum", 1, dist.group.WORLD) + 0


def gather_index(index):
    rank_indices = [torch.empty_like(index) for _ in range(dist.get_world_size())]
    dist.all_gather(rank_indices, index)
    return torch.cat(rank_indices)


@shardcheck.contract(partition="padded", masks=["none", "causal"], gqa=True, backward=True)
def all_gather(x):
    """Uses the default group throughout."""
    return attend(x.q, Gather.apply(x.k), Gather.apply(x.v), x.mask(gather_index(x.kv_index)))


@shardcheck.contract(partition="padded")
def sees_padding(x):
    print("user output")
    return attend(x.q, Gather.apply(x.k), Gather.apply(x.v))


PROCESS_CACHE = {}


@shardcheck.contract(partition="padded")
def caches_world_size(x):
    """Correct in a real job, where a process never changes its world size."""
    assert PROCESS_CACHE.setdefault("world_size", dist.get_world_size()) == x.group.size()
    return all_gather(x)
