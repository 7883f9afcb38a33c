"""Checks and sweeps."""

import os
from typing import Any

import torch

from shardcheck import _core
from shardcheck._equivalence import Equivalence
from shardcheck._expression import format_expression
from shardcheck._launch.config import parse_device
from shardcheck._report import Report, parse_report
from shardcheck._serialization import Cases, Fields, resolve_cases, to_json
from shardcheck._target import Checkable, TargetSpec


def check(
    impl: Checkable,
    cases: Cases = None,
    contract: Fields | None = None,
    backend: str | None = None,
    device: str | torch.device = "cpu",
    *,
    shrink: bool = True,
) -> Report:
    """Runs `impl` on every rank of a mesh, and compares its results with the reference.

    Args:
        impl: A callable that takes a `Shard`, and returns `out` or `(out, lse)`. Gradients come
            from autograd, unless it returns `(out, lse, dq, dk, dv)`.
        cases: A case (a dict, or a string of `key=value` arguments), several cases, the path of a
            JSON file, or a sweep: "quick" (the default) or "full".
        contract: Contract fields, which override those declared with `shardcheck.contract`.
        backend: "threads", "processes", "spawn", "mpi", "gloo" or "nccl". The default is the job's
            under `torchrun` or `mpiexec`; otherwise "processes", or "threads" for a `thread_safe`
            contract.
        device: "cpu" or "cuda".
        shrink: Whether to shrink a failing case to the smallest with the same failure.

    Returns:
        The report, which is truthy if at least one case was compared and none failed.

    Raises:
        TypeError: If `impl` is not callable, or a case has an unsupported type.
        ValueError: If a case, the contract, `backend` or `device` is invalid. No rank has run.
    """
    spec = TargetSpec(impl, contract)
    target = spec.build_target()
    torch_device = parse_device(device)
    backend = backend or os.environ.get("SHARDCHECK_BACKEND")
    launcher = spec.make_launcher(not backend, torch_device)
    options = _core.CheckOptions(launcher, backend or None, torch_device)

    def format_repro(case: str | None) -> str:
        keywords = {"contract": contract, "backend": backend, "device": str(device)}
        args = [format_expression(impl), repr(case) if case else "..." if cases else ""]
        args += [f"{key}={value!r}" for key, value in keywords.items() if value and value != "cpu"]
        return f"shardcheck.check({', '.join(filter(None, args))})"

    cases_json = to_json(resolve_cases(cases, target))
    return parse_report(*target.check(cases_json, options, shrink, format_repro))


def check_equivalent(
    equivalence: Equivalence,
    cases: Cases = None,
    backend: str | None = None,
    device: str | torch.device = "cpu",
    *,
    shrink: bool = True,
) -> Report:
    """Compares the outputs and gradients of a sharded function with its unsharded version's.

    Args:
        equivalence: The two functions, with their inputs and outputs.
        cases: A case (a dict, or a string of `key=value` arguments), several cases, the path of a
            JSON file, or a sweep of sizes, meshes and dtypes: "quick" (the default) or "full".
        backend: "threads", "processes", "spawn", "mpi", "gloo" or "nccl". The default is the job's
            under `torchrun` or `mpiexec`; otherwise "processes", or "threads" for a `thread_safe`
            contract.
        device: "cpu" or "cuda".
        shrink: Whether to shrink a failing case to the smallest with the same failure.

    Returns:
        The report, which is truthy if at least one case was compared and none failed.

    Raises:
        TypeError: If `equivalence` is not an `Equivalence`, or a case has an unsupported type.
        ValueError: If a case, the contract, `backend` or `device` is invalid. No rank has run.
    """
    if not isinstance(equivalence, Equivalence):
        raise TypeError(f"equivalence must be a shardcheck.Equivalence, got {equivalence!r}")
    return check(equivalence, cases, None, backend, device, shrink=shrink)


def sweep(
    contract: Fields | Checkable | None = None, kind: str = "quick", seed: int = 0
) -> list[dict[str, Any]]:
    """Generates the edge cases that a contract allows.

    Args:
        contract: Contract fields, or a function or `Equivalence` that declares them.
        kind: "quick" or "full".
        seed: Selects the combinations of options, and the input data.

    Returns:
        The cases as dicts, smallest first.

    Raises:
        ValueError: If `contract` or `kind` is invalid.
    """
    if callable(contract) or isinstance(contract, Equivalence):
        spec = TargetSpec(contract)
    else:
        spec = TargetSpec(lambda x: x.q, contract)
    if not kind.isalpha():
        raise ValueError(f"kind must be quick or full, got '{kind}'")
    return resolve_cases(kind, spec.build_target(), seed)
