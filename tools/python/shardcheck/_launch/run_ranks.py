"""Runs any distributed code on the simulated mesh, without comparing its results."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch

from shardcheck import _core
from shardcheck._launch.config import LaunchConfig, parse_device
from shardcheck._serialization import Mesh, to_json


@dataclass(frozen=True)
class RunResult:
    """The result of a run. Only the first failure is reported, not its effects on other ranks."""

    outcome: str
    """completed, threw, died, deadlock, misuse, timeout or skipped."""
    rank: int
    """The rank that caused a failure, or -1."""
    message: str
    results: list[Any]
    """Each rank's return value, if the run completed."""
    trace: _core.Trace
    notes: list[str]

    @property
    def ok(self) -> bool:
        """Whether the run completed."""
        return self.outcome == "completed"

    def __bool__(self) -> bool:
        return self.ok


def _make_rank_function(function: Callable[[_core.Rank], object]) -> _core.RankFunctionHandle:
    return _core.wrap_bytes_function(lambda rank: cloudpickle.dumps(function(rank)))


def run_ranks(
    function: Callable[[_core.Rank], object],
    mesh: Mesh = 2,
    backend: str | None = None,
    device: str | torch.device = "cpu",
    *,
    seed: int = 0,
    ordering: str = "strict",
    first_rank: int = 0,
    timeout_seconds: float = 300,
) -> RunResult:
    """Calls `function` on each rank of a new mesh, with `torch.distributed` initialized.

    Args:
        function: Takes a `Rank`, and returns any picklable value.
        mesh: A world size, or the sizes of named axes.
        backend: "threads", "processes", "spawn", "mpi", "gloo" or "nccl". The default is the job's
            under `torchrun` or `mpiexec`, and otherwise "processes".
        device: "cpu" or "cuda".
        seed: Selects the schedule, and seeds each rank's random generator.
        ordering: When an operation can complete: "strict" as on NCCL, "loose" as on Gloo and MPI.
        first_rank: Makes the mesh a subgroup of a job whose first `first_rank` ranks are idle.
        timeout_seconds: The maximum time that a rank may compute without communicating.

    Returns:
        The outcome, each rank's return value and the trace. A failure of the ranks is not raised.

    Raises:
        TypeError: If `function` is not callable.
        ValueError: If another argument is invalid.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")
    if not 0 < timeout_seconds <= 1e7:
        raise ValueError(f"timeout_seconds must be in (0, 1e7], got {timeout_seconds}")
    device = parse_device(device)
    make_function = functools.partial(_make_rank_function, function)
    launcher = functools.partial(
        LaunchConfig,
        make_function=make_function,
        is_default_backend=not backend,
        requested_device=device,
    )
    backend = backend or ("mpi" if _core.get_mpi_world_size() > 1 else "processes")
    case = to_json({"mesh": mesh, "seed": seed, "first_rank": first_rank})
    fields = _core.run_rank_function(
        make_function(), launcher, backend, device, case, ordering, timeout_seconds
    )
    fields["results"] = [pickle.loads(result) for result in fields["results"]]
    return RunResult(**fields)
