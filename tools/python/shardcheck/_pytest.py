"""Generates pytest tests from a sweep."""

import os
import shlex
from collections.abc import Callable
from typing import Any

from shardcheck import _core
from shardcheck._launch.config import parse_device
from shardcheck._serialization import Cases, Fields, resolve_cases, to_json
from shardcheck._target import Checkable, TargetSpec


def _format_test_id(case: Fields, only_mesh: bool) -> str:
    args = _core.to_key_value_args(to_json(case))
    return "-".join(arg for arg in args if not only_mesh or arg.startswith("mesh"))


def suite(
    impl: Checkable,
    cases: Cases = None,
    contract: Fields | None = None,
    backend: str | None = None,
    device: str = "cpu",
) -> Callable[..., None]:
    """Creates a pytest test function that checks `impl`. Assign it to a name that pytest collects:

        test_my_attention = shardcheck.suite(my_attention)

    The SHARDCHECK_* environment variables override the arguments, as they do under GoogleTest.

    Args:
        impl: An attention function or an `Equivalence`.
        cases: A case (a dict, or a string of `key=value` arguments), several cases, the path of a
            JSON file, or a sweep: "quick" (the default) or "full".
        contract: Contract fields, which override those declared with `shardcheck.contract`.
        backend: "threads", "processes", "spawn", "mpi", "gloo" or "nccl". The default is the job's
            under `torchrun` or `mpiexec`; otherwise "processes", or "threads" for a `thread_safe`
            contract.
        device: "cpu" or "cuda".

    Returns:
        A test with one parameter set for each mesh of a sweep, such as `[mesh=3]`, or for each
        listed case. A failure's message is the report.

    Raises:
        ValueError: If an argument is invalid, or `cases` is empty.
    """
    import pytest

    spec = TargetSpec(impl, contract)
    target = spec.build_target()
    # Leaving "cpu" unset lets a contract that needs a GPU select "cuda".
    torch_device = None if device == "cpu" else parse_device(device)
    launcher = spec.make_launcher(
        not (backend or os.environ.get("SHARDCHECK_BACKEND")), torch_device
    )
    options = _core.CheckOptions(launcher, backend or None, torch_device)
    cases = cases if cases is not None else os.environ.get("SHARDCHECK_SWEEP") or "quick"
    is_sweep = isinstance(cases, str) and cases.isalpha()
    groups: dict[str, list[dict[str, Any]]] = {}
    for case in resolve_cases(cases, target):
        groups.setdefault(_format_test_id(case, only_mesh=is_sweep), []).append(case)
    if not groups:
        raise ValueError("cases must not be empty")

    @pytest.mark.parametrize("group", sorted(groups) if is_sweep else list(groups))
    def test_cases(request: pytest.FixtureRequest, group: str) -> None:
        node = request.node
        path = os.path.relpath(node.path, request.config.invocation_params.dir)
        command = "pytest " + shlex.quote(f"{path}::{node.nodeid.partition('::')[2]}")
        status, text = target.check_as_test(
            to_json(groups[group]), options, node.name, command, str(node.path)
        )
        if status == "failed":
            pytest.fail(text, pytrace=False)
        if status == "skipped":
            pytest.skip(text)
        print(text, end="")

    return test_cases
