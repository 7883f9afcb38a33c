"""Python's additions to the library's `LaunchOptions`, and the entry point of spawned ranks."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import cloudpickle
import torch

from shardcheck import _core, _kernels
from shardcheck._launch import c10d_patches
from shardcheck._launch.rank_runtime import RankRuntime
from shardcheck._launch.torchrun import TorchrunJob, choose_job_backend, is_in_job

Launcher: TypeAlias = Callable[[str, str], "LaunchConfig"]
"""Creates the `LaunchConfig` of one rank pool from the library's backend and device type."""


def parse_device(device: str | torch.device) -> torch.device:
    if str(device).lower().partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu or cuda, got '{device}'")
    return torch.device(str(device).lower())


def make_interpreter_command(statement: str) -> list[str]:
    """Returns the arguments that execute `statement` in a new interpreter with this `sys.path`."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]; {statement}", *sys.path]


def _can_run_backward_after_fork() -> bool:
    pid = os.fork()
    if pid == 0:
        try:
            with torch.enable_grad():
                torch.autograd.backward(torch.ones((), requires_grad=True).clone())
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _can_fork(device: torch.device, runs_backward_in_parent: bool) -> bool:
    if torch.cuda.device_count() == 0:
        return True
    if device.type == "cuda" or torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return False
    # With a GPU visible, a backward pass starts autograd threads, which a fork does not inherit.
    return not runs_backward_in_parent and _can_run_backward_after_fork()


class LaunchConfig:
    """The options and callbacks with which src/launch.cpp creates one rank pool.

    Args:
        backend: The backend that the library chose. It is replaced where Python cannot use it.
        device_type: "cpu" or "cuda".
        make_function: Sent to each spawned rank, which calls it once.
        is_default_backend: Whether the user left the backend unset.
        requested_device: The user's device, whose index a job's process keeps.
        runs_backward_in_parent: Whether this process runs backward passes between runs.
    """

    def __init__(
        self,
        backend: str,
        device_type: str,
        *,
        make_function: Callable[[], _core.RankFunctionHandle],
        is_default_backend: bool,
        requested_device: torch.device | None = None,
        runs_backward_in_parent: bool = False,
    ) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="shardcheck-")
        c10d_patches.install_patches()
        self._make_function = make_function
        self._device = torch.device(device_type)
        if requested_device is not None and requested_device.type == device_type:
            self._device = requested_device
        if is_default_backend and is_in_job():
            backend = choose_job_backend(self._device)
        elif backend == "processes" and not _can_fork(self._device, runs_backward_in_parent):
            backend = "spawn"
        if backend == "processes":
            c10d_patches.preload_dynamo()
        self.backend = backend
        self.runtime = RankRuntime(Path(self._directory.name), is_threaded=backend == "threads")

    def __del__(self) -> None:
        if hasattr(self, "_directory"):
            self._directory.cleanup()

    def get_job(self) -> TorchrunJob:
        return TorchrunJob(self.backend, self._device)

    def get_spawn_arguments(self) -> list[str]:
        return make_interpreter_command(f"import {__name__} as config; config.run_fork_server()")

    def serialize_setup(self) -> bytes:
        """Returns the bytes that `_load_rank` receives in each spawned rank."""
        try:
            pickled_function = cloudpickle.dumps(self._make_function)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise ValueError(
                f"The spawn backend sends the function to its ranks with cloudpickle, "
                f"which failed: {error}"
            ) from error
        return pickle.dumps((self.runtime, _kernels.is_enabled(), pickled_function))

    def pop_traceback(self, rank: int) -> str:
        """Returns the traceback of `rank`, or else of the lowest rank with one, and clears all."""
        tracebacks = {}
        for path in Path(self._directory.name).iterdir():
            if text := path.read_text(errors="replace"):
                # After a fatal signal, faulthandler appends a list of extension modules.
                tracebacks[int(path.name)] = text.partition("\nExtension modules:")[0].rstrip()
                path.write_text("")
        rank = rank if rank in tracebacks else min(tracebacks, default=-1)
        return f"\nRank {rank} stopped at:\n{tracebacks[rank]}" if rank in tracebacks else ""


def _load_rank(setup: bytes) -> tuple[RankRuntime, _core.RankFunctionHandle]:
    runtime, uses_cpu_kernels, pickled_function = pickle.loads(setup)
    if uses_cpu_kernels:
        _kernels.use_cpu_kernels()  # Must precede the function's module importing flash_attn.
    runtime.initialize_rank_process()
    # Unlike `random`, NumPy does not reseed its global generator after a fork.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    return runtime, pickle.loads(pickled_function)()


def run_fork_server() -> None:
    """Forks the ranks of the spawn backend. Only the ranks import the user's modules."""
    # Keeps an import that calls `torch.cuda.is_available()` from initializing CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    c10d_patches.preload_dynamo()
    _core.serve_as_rank(_load_rank)
