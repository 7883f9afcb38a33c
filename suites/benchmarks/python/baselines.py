"""Compared runs without shardcheck: on Gloo, on threads, or under torchrun.

As a script under torchrun, it performs one run.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from algorithms import ring_attention, split_evenly, ulysses_attention

HEADS, HEAD_DIM = 8, 16
STRATEGIES = {"ulysses": ulysses_attention, "ring": ring_attention}


def run_and_compare(strategy: str, length: int, seed: int) -> None:
    """Runs `strategy` and compares each rank's local output, without gathering."""
    rank, shard_lengths = dist.get_rank(), split_evenly(length, dist.get_world_size())
    generator = torch.Generator().manual_seed(seed)
    global_qkv = torch.randn(3, 1, length, HEADS, HEAD_DIM, generator=generator)
    q, k, v = global_qkv.split(shard_lengths, 2)[rank].contiguous()
    out = STRATEGIES[strategy](q, k, v, shard_lengths, dist.distributed_c10d._get_default_group())
    qkv_fp64 = (x.double().transpose(1, 2) for x in (q, global_qkv[1], global_qkv[2]))
    expected = F.scaled_dot_product_attention(*qkv_fp64).transpose(1, 2)
    if not torch.allclose(out.double(), expected, 0, 1e-4):
        raise AssertionError(f"{strategy} is wrong on {length} tokens")


def time_warm_runs(strategy: str, lengths: Sequence[int]) -> float:
    for length in lengths[:8]:
        run_and_compare(strategy, length, 0)
    dist.barrier()
    start = time.perf_counter()
    for seed, length in enumerate(lengths):
        run_and_compare(strategy, length, seed)
    dist.barrier()
    return time.perf_counter() - start


def run_gloo_rank(
    store_path: str, rank: int, world_size: int, strategy: str, lengths: Sequence[int]
) -> float:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=world_size)
    seconds = time_warm_runs(strategy, lengths)
    dist.destroy_process_group()
    return seconds


def time_on_gloo(world_size: int, strategy: str, lengths: Sequence[int]) -> float:
    """Returns the seconds for one run per length on Gloo, after warm-up."""
    with tempfile.TemporaryDirectory() as directory, create_process_pool(world_size) as pool:
        futures = [
            pool.submit(run_gloo_rank, f"{directory}/store", rank, world_size, strategy, lengths)
            for rank in range(world_size)
        ]
        return [future.result() for future in futures][0]


def emulate_batch_isend_irecv(ops: list[dist.P2POp]) -> list[Any]:
    """Emulates a ring step with an all-to-all, since the threaded group has no send or recv."""
    send, recv = ops
    send_sizes, recv_sizes = (
        [op.tensor.numel() * (rank == op.group_peer) for rank in range(dist.get_world_size())]
        for op in ops
    )
    dist.all_to_all_single(recv.tensor.view(-1), send.tensor.view(-1), recv_sizes, send_sizes)
    return []


def run_threaded_ranks(world_size: int, strategy: str, lengths: Sequence[int]) -> float:
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

    _install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    torch.set_num_threads(1)
    dist.batch_isend_irecv = emulate_batch_isend_irecv
    store = dist.HashStore()

    def run_rank(rank: int) -> float:
        dist.init_process_group("threaded", rank=rank, world_size=world_size, store=store)
        return time_warm_runs(strategy, lengths)

    with ThreadPoolExecutor(world_size) as pool:
        return [*pool.map(run_rank, range(world_size))][0]


def time_on_threads(world_size: int, strategy: str, lengths: Sequence[int]) -> float:
    """Returns the seconds for one run per length on PyTorch's threaded group, after warm-up."""
    with create_process_pool(1) as pool:
        return pool.submit(run_threaded_ranks, world_size, strategy, lengths).result()


def create_process_pool(process_count: int) -> ProcessPoolExecutor:
    """Creates workers that have PyTorch loaded, without shardcheck's c10d patches."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return ProcessPoolExecutor(process_count, context)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run_and_compare("ulysses", 16 * int(os.environ["WORLD_SIZE"]), 0)
    dist.destroy_process_group()
