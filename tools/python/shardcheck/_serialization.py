"""Converts Python values to the JSON and plain tensors that the library accepts."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch

from shardcheck import _core

Fields: TypeAlias = Mapping[str, Any]
Case: TypeAlias = Fields | str
"""A dict, or a string of `key=value` arguments."""
Cases: TypeAlias = Case | Iterable[Case] | os.PathLike[str] | None
"""One case or several, a JSON file, or a sweep: "quick" (also None) or "full"."""
Mesh: TypeAlias = int | Mapping[str, int]
"""A world size, or the sizes of named axes, of which the last varies fastest."""


def _to_json_value(value: object) -> object:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A case or contract field must be JSON-serializable, got {value!r}")


def to_json(value: object) -> str:
    return json.dumps(value, default=_to_json_value)


def to_local_tensor(value: object, name: str) -> torch.Tensor:
    """Returns this rank's data as a plain tensor, still attached to autograd."""
    if type(value) is torch.Tensor:
        return value
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"The function returned {type(value).__name__} for {name}, not a tensor")
    # `to_local` unwraps a DTensor, and `clone` waits for a functional collective's result.
    local_tensor: torch.Tensor = value.to_local() if hasattr(value, "to_local") else value
    return local_tensor.clone()


def parse_json(text: str) -> Any:
    """Parses the library's JSON. A case keeps `mesh_order` only if sorting would change its mesh.

    Dicts keep their order otherwise, and the key would override the order of a replaced `mesh`.
    """

    def drop_sorted_order(fields: dict[str, Any]) -> dict[str, Any]:
        order = fields.get("mesh_order")
        if isinstance(order, list) and order == sorted(order):
            del fields["mesh_order"]
        return fields

    return json.loads(text, object_hook=drop_sorted_order)


def to_case_dict(case: Case) -> dict[str, Any]:
    if isinstance(case, str):
        return dict(parse_json(_core.parse_case(case)))
    if not isinstance(case, Mapping):
        raise TypeError(f"case must be a dict or a string of key=value arguments, got {case!r}")
    return dict(case)


def _is_path(text: str) -> bool:
    return os.path.isfile(text) or (bool(text.strip()) and "=" not in text and "{" not in text)


def resolve_cases(cases: Cases, target: _core.CheckTarget, seed: int = 0) -> list[dict[str, Any]]:
    if cases is None or (isinstance(cases, str) and cases.isalpha()):
        return [parse_json(case) for case in target.generate_sweep(cases or "quick", seed)]
    if isinstance(cases, os.PathLike) or (isinstance(cases, str) and _is_path(cases)):
        return [parse_json(case) for case in _core.load_cases(os.fspath(cases))]
    if isinstance(cases, str | Mapping):
        return [to_case_dict(cases)]
    return [to_case_dict(case) for case in cases]
