"""Attaches a contract to a callable, and finds it again through any wrappers."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

import torch

from shardcheck._serialization import Fields, to_json

_ATTRIBUTE = "shardcheck_contract"


def attach_contract(function: object, fields: Fields) -> None:
    """Adds `fields` to those that `function` already declares."""
    declared_fields = vars(function).get(_ATTRIBUTE, {})
    for key in sorted(declared_fields.keys() & fields.keys()):
        # `functools.wraps` copies the contract, and a wrapper may override the copy's fields.
        is_copy = hasattr(function, "__wrapped__")
        if not is_copy and to_json(declared_fields[key]) != to_json(fields[key]):
            raise ValueError(
                f"contract.{key} must be declared once, got {declared_fields[key]!r} and "
                f"{fields[key]!r}. To override it for one check, pass contract= to that check."
            )
    if isinstance(function, type):
        setattr(function, _ATTRIBUTE, {**declared_fields, **fields})
    else:
        vars(function)[_ATTRIBUTE] = {**declared_fields, **fields}


def _iterate_delegates(function: object) -> Iterator[object]:
    """Yields `function`, then each callable to which a call of the previous one is dispatched."""
    for _ in range(32):  # Bounds a cycle of `__wrapped__` attributes.
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, torch.nn.Module):
            function = function._modules.get("_orig_mod") or _get_module_entry_point(function)
        elif isinstance(function, type):  # A wrapper may construct the instance that it calls.
            is_module = issubclass(function, torch.nn.Module)
            function = inspect.getattr_static(
                function, "forward" if is_module else "__call__", None
            )
        elif isinstance(function, MethodType) and function.__func__ is torch.nn.Module.__call__:
            function = function.__self__
        elif inspect.getattr_static(function, "__wrapped__", None) is not None:
            function = getattr(function, "__wrapped__")  # noqa: B009
        elif isinstance(
            call := inspect.getattr_static(type(function), "__call__", None), FunctionType
        ):
            function = MethodType(call, function)
        else:
            return


def _get_module_entry_point(module: torch.nn.Module) -> object:
    return module.__call__ if hasattr(module.__call__, _ATTRIBUTE) else module.forward


def find_own_contract(function: object) -> Fields | None:
    """Returns the contract of `function`, or of the method or function that it dispatches to."""
    for delegate in _iterate_delegates(function):
        owner = delegate.__func__ if isinstance(delegate, MethodType) else delegate
        if isinstance(fields := inspect.getattr_static(owner, _ATTRIBUTE, None), dict):
            return fields
    return None


def _list_names(code: CodeType) -> list[str]:
    nested_code = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for nested in nested_code for name in _list_names(nested))]


def _list_references(function: object) -> list[tuple[object, bool]]:
    """Lists the callables that `function` refers to, each with whether to search its references."""
    instance = function.__self__ if isinstance(function, MethodType) else None
    function = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(function, functools.partial):
        arguments = (*function.args, *function.keywords.values())
        return [(value, True) for value in arguments if callable(value)]
    if not isinstance(function, FunctionType):
        return []
    names = _list_names(function.__code__)
    bound_values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            bound_values.append(cell.cell_contents)
    named_values = [function.__globals__.get(name) for name in names]
    for owner in (instance, *bound_values, *named_values):
        if isinstance(owner, torch.nn.Module):
            named_values += [owner._modules.get(name) for name in names]
        if owner is not None and (owner is instance or isinstance(owner, ModuleType)):
            named_values += [inspect.getattr_static(owner, name, None) for name in names]
    # Searching the globals of other modules would traverse all of PyTorch.
    module_name = function.__module__
    return [(value, True) for value in bound_values if callable(value)] + [
        (value, getattr(value, "__module__", None) == module_name)
        for value in named_values
        if callable(value)
    ]


def find_wrapped_contracts(function: object) -> list[Fields]:
    """Returns the distinct contracts of the callables that the code of `function` refers to.

    A `Shard` cannot be constructed, so a wrapper such as `lambda x: ring(x)` passes on its own, and
    the contract of the callee applies to it.
    """
    contracts: list[Fields] = []
    visited: dict[int, object] = {}
    pending = [(function, True)]
    while pending:
        value, is_searched = pending.pop()
        if id(value) in visited:
            continue
        visited[id(value)] = value
        if (fields := find_own_contract(value)) is not None:
            contracts += [] if fields in contracts else [fields]
        elif is_searched:
            for delegate in _iterate_delegates(value):
                pending += _list_references(delegate)
    return contracts
