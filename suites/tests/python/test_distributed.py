"""Tests torch.distributed inside a rank."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardcheck
from shardcheck._launch import c10d_patches


@pytest.fixture(params=["processes", "threads"])
def run_on_ranks(request):
    def run_function(function, mesh, **options):
        result = shardcheck.run_ranks(function, mesh, request.param, **options)
        assert result.ok, result.message
        return result.results

    return run_function


def sum_ranks(group=None):
    value = torch.tensor([dist.get_rank()])
    dist.all_reduce(value, group=group)
    return value.item()


def test_all_reduce_sums_over_default_axis_and_new_groups(run_on_ranks):
    def sum_over_groups(rank):
        groups = [dist.new_group([0, 3], backend="gloo"), dist.new_group([1, 2])]
        pair = groups[dist.get_rank() in (1, 2)]
        sums = sum_ranks(), sum_ranks(rank.axes["a"]), sum_ranks(pair)
        return *sums, dist.get_process_group_ranks(pair)

    assert run_on_ranks(sum_over_groups, {"a": 2, "b": 2}) == [
        (6, 2, 3, [0, 3]),
        (6, 4, 3, [1, 2]),
        (6, 2, 3, [1, 2]),
        (6, 4, 3, [0, 3]),
    ]


def test_first_rank_offsets_global_ranks(run_on_ranks):
    def get_rank_ids(rank):
        group = rank.group
        return dist.get_rank(), dist.get_rank(group), dist.get_world_size(), sum_ranks(group)

    assert run_on_ranks(get_rank_ids, 2, first_rank=3) == [(3, 0, 5, 7), (4, 1, 5, 7)]


def test_object_collectives_return_every_object(run_on_ranks):
    def exchange_objects(rank):
        gathered, broadcast_list = [None] * 3, ["x" * dist.get_rank()]
        dist.all_gather_object(gathered, {"rank": dist.get_rank()})
        dist.broadcast_object_list(broadcast_list, src=2)
        return [item["rank"] for item in gathered], broadcast_list

    assert run_on_ranks(exchange_objects, 3) == [([0, 1, 2], ["xx"])] * 3


def test_functional_polled_and_future_collectives_complete(run_on_ranks):
    def run_async_collectives(rank):
        local_value = torch.tensor([1.0 + dist.get_rank()])
        gathered = funcol.all_gather_tensor(local_value, 0, rank.group).tolist()
        work = dist.all_reduce(local_value, async_op=True)
        while not work.is_completed():
            pass
        return gathered, dist.all_reduce(local_value, async_op=True).get_future().wait()[0].item()

    assert run_on_ranks(run_async_collectives, 2) == [([1, 2], 6)] * 2


def test_dtensor_matmul_matches_unsharded_output_and_gradient(run_on_ranks):
    a, b = torch.randn(5, 6), torch.randn(6, 3)

    def run_matmul(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "inner"))
        left = distribute_tensor(a, mesh, [Shard(0), Shard(1)]).requires_grad_()
        out = (left @ distribute_tensor(b, mesh, [Replicate(), Shard(0)])).full_tensor()
        out.sum().backward()
        return out.detach(), left.grad.full_tensor()

    for out, grad in run_on_ranks(run_matmul, 4):
        torch.testing.assert_close(out, a @ b)
        torch.testing.assert_close(grad, b.sum(1).expand(5, 6))


def test_all_reduce_is_traced_and_size_mismatch_is_misuse():
    def reduce_ones(rank, size_skew):
        dist.all_reduce(torch.ones(2 + size_skew * dist.get_rank()))

    run = shardcheck.run_ranks(lambda rank: reduce_ones(rank, 0))
    assert run.trace.count(1, "all_reduce") == 1 and run.trace.ranks[0][0].peers == [1]
    run = shardcheck.run_ranks(lambda rank: reduce_ones(rank, 1))
    assert run.outcome == "misuse" and "in reduce_ones" in run.message and not run


def test_patches_reject_changed_private_api(monkeypatch):
    monkeypatch.setattr(dist.distributed_c10d, "_new_process_group_helper", lambda size: None)
    with pytest.raises(RuntimeError, match="_new_process_group_helper"):
        c10d_patches.install_patches.__wrapped__()
