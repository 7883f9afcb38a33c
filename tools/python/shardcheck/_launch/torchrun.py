"""The `torchrun` job that this process belongs to."""

import atexit
import os

import torch
import torch.distributed as dist

from shardcheck._launch import c10d_patches


def is_in_job() -> bool:
    """Returns whether this is one of several processes of a job, and is not inside a rank."""
    if c10d_patches.get_current_state():
        return False
    if dist.is_initialized():
        return dist.get_world_size() > 1
    return dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1


def choose_job_backend(device: torch.device) -> str:
    if device.type == "cuda":
        return "nccl"
    if dist.is_initialized() and "gloo" not in dist.get_backend_config():
        raise ValueError(
            "This job has no Gloo group for CPU tensors. Pass device='cuda' to use NCCL, "
            "or backend='gloo' or 'processes' to stay on the CPU."
        )
    return "gloo"


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class TorchrunJob:
    """The fields of a C++ `RunningJob`. Initializes the default group if the program has not."""

    def __init__(self, backend: str, device: torch.device) -> None:
        if backend == "nccl" and not (dist.is_nccl_available() and device.type == "cuda"):
            raise ValueError("backend 'nccl' needs device='cuda' and a PyTorch built with NCCL")
        if not dist.is_initialized():
            if not dist.is_torchelastic_launched():
                raise ValueError(f"backend '{backend}' needs a job: start this under torchrun")
            dist.init_process_group(backend)
            atexit.register(_destroy_default_group)
        self._backend = backend
        self.store = c10d_patches.get_default_store()
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.device = device
        if device.type == "cuda" and device.index is None:
            index = dist.get_node_local_rank(fallback_rank=torch.cuda.current_device())
            self.device = torch.device("cuda", index % torch.cuda.device_count())

    def make_backend(self, store: object, rank: int, size: int) -> object:
        class_name = "ProcessGroupNCCL" if self._backend == "nccl" else "ProcessGroupGloo"
        return getattr(dist, class_name)(store, rank, size)
