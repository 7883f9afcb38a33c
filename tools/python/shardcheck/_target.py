"""Converts a Python function or an `Equivalence` to the library's `CheckTarget`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from shardcheck import _core
from shardcheck._declared_contract import attach_contract, find_own_contract, find_wrapped_contracts
from shardcheck._equivalence import Equivalence
from shardcheck._launch.config import LaunchConfig, Launcher
from shardcheck._serialization import Fields, to_json, to_local_tensor

Attention: TypeAlias = Callable[[_core.Shard], torch.Tensor | Sequence[torch.Tensor | None]]
Checkable: TypeAlias = Attention | Equivalence
_Function = TypeVar("_Function", bound=Attention)

_OUTPUT_NAMES = ("out", "lse", "dq", "dk", "dv")
_EQUIVALENCE_CONTRACT = {"dtypes": ["fp32", "bf16", "fp16"], "backward": True}


def contract(**fields: Any) -> Callable[[_Function], _Function]:
    """Declares which cases a function supports, and so which cases a sweep generates.

        @shardcheck.contract(partition="zigzag", masks=["causal"], backward=True)
        def my_ring(x): ...

    Args:
        **fields: The fields of the C++ `Contract`. Unlike there, `subgroups` defaults to False;
            set it if the function works on an `x.group` that is not the default group.

    Returns:
        A decorator that attaches the contract and returns the same function. Stacked decorators
        combine their fields. It raises `ValueError` if a field is unknown, invalid or conflicting.
    """

    def declare_contract(function: _Function) -> _Function:
        TargetSpec(function, fields).build_target()  # Validates `fields` at the definition.
        attach_contract(function, fields)
        return function

    return declare_contract


def _call_attention(function: Attention, x: _core.Shard) -> list[torch.Tensor | None]:
    results = function(x)
    if not isinstance(results, tuple | list):
        return [to_local_tensor(results, "out"), None, None, None, None]
    if len(results) not in (1, 2, 5):
        raise TypeError(
            f"The function returned {len(results)} values. It must return out, (out, lse) or "
            "(out, lse, dq, dk, dv)."
        )
    named_results = zip(_OUTPUT_NAMES, [*results, None, None, None, None], strict=False)
    return [
        None if value is None else to_local_tensor(value, name) for name, value in named_results
    ]


def _get_function_name(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


@dataclass(frozen=True)
class TargetSpec:
    """A picklable description of a `CheckTarget`."""

    impl: Checkable
    overrides: Fields | None = None
    """Contract fields that override those that `impl` declares."""
    label: str = ""

    @property
    def name(self) -> str:
        if isinstance(self.impl, Equivalence):
            return self.label or self.impl.name or _get_function_name(self.impl.sharded)
        return self.label or _get_function_name(self.impl)

    def build_target(self) -> _core.CheckTarget:
        def to_contract(declared_fields: Fields) -> str:
            return to_json({"subgroups": False, **declared_fields, **(self.overrides or {})})

        if isinstance(self.impl, Equivalence):
            fields = find_own_contract(self.impl) or find_own_contract(self.impl.sharded) or {}
            contract = to_contract({**_EQUIVALENCE_CONTRACT, **fields, **self.impl.contract})
            meshes = [to_json({"mesh": mesh}) for mesh in self.impl.meshes]
            return _core.make_equivalence_target(self.name, self.impl, contract, meshes)
        contract = to_contract(self._find_declared_contract())
        if not callable(self.impl):
            raise TypeError(f"impl must be callable or an Equivalence, got {self.impl!r}")
        function = functools.partial(_call_attention, self.impl)
        return _core.make_attention_target(self.name, function, contract)

    def _find_declared_contract(self) -> Fields:
        if (fields := find_own_contract(self.impl)) is not None:
            return fields
        contracts = find_wrapped_contracts(self.impl)
        if len(contracts) > 1 and self.overrides is None:
            raise ValueError(
                f"contract must be declared for {self.name}, because it calls functions with "
                f"different contracts: {contracts[0]} and {contracts[1]}"
            )
        return contracts[0] if len(contracts) == 1 else {}

    def make_rank_function(self) -> _core.RankFunctionHandle:
        return self.build_target().make_rank_function()

    def make_launcher(
        self, is_default_backend: bool, device: torch.device | None = None
    ) -> Launcher:
        return functools.partial(
            LaunchConfig,
            make_function=self.make_rank_function,
            is_default_backend=is_default_backend,
            requested_device=device,
            runs_backward_in_parent=isinstance(self.impl, Equivalence),
        )
