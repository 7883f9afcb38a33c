"""Gives each rank its own `torch.distributed` state.

All uses of that package's private API are here, and `install_patches` checks that it is unchanged.
The patches have no effect outside a rank.
"""

import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store

from shardcheck import _core

_c10d: Any = dist.distributed_c10d
_TABLE_NAMES = (
    "pg_map",
    "pg_names",
    "pg_group_ranks",
    "pg_backend_config",
    "tags_to_pg",
    "pg_to_tag",
    "pg_coalesce_state",
)
_FIELD_NAMES = (*_TABLE_NAMES, "default_pg", "group_count")
_HELPER_PARAMETERS = ["group_size", "group_rank", "global_ranks_in_group", "backend", "store"]


class ProcessGroupState:
    """One rank's values for the fields of `torch.distributed.distributed_c10d._world`."""

    def __init__(self, rank: _core.Rank, is_threaded: bool) -> None:
        self.rank = rank
        # DeviceMesh keeps per-thread caches if the backend is "threaded". Libraries search the
        # backend's name for "cpu" to decide whether they may send CPU tensors.
        self._backend = "threaded" if is_threaded else "cpu:shardcheck,cuda:shardcheck"
        self._store = HashStore()
        self.fields: dict[str, Any] = {name: {} for name in _TABLE_NAMES} | {"group_count": 1}
        self.first_rank = rank.global_rank - rank.group.rank()
        default_group = rank.group
        if self.first_rank > 0:
            # The job's first ranks are idle, so its group has no backend to communicate through.
            size = self.first_rank + rank.group.size()
            default_group = dist.ProcessGroup(self._store, rank.global_rank, size)
            self.register_group(default_group, range(size), name="job")
        self.fields["default_pg"] = default_group
        for group in (rank.group, *rank.axes.values()):
            self.register_group(group, _core.get_global_ranks(group), group.group_name)

    def register_group(self, group: dist.ProcessGroup, members: Sequence[int], name: str) -> None:
        tag = f"ptd:{name}"
        self.fields["pg_map"][group] = (self._backend, self._store)
        self.fields["pg_names"][group] = name
        self.fields["pg_group_ranks"][group] = {member: i for i, member in enumerate(members)}
        self.fields["pg_backend_config"][group] = self._backend
        self.fields["pg_to_tag"][group] = tag
        self.fields["tags_to_pg"][tag] = [group]
        self.fields["tags_to_pg"].setdefault("", []).append(group)

    def new_group(self, members: list[int]) -> tuple[Any, Store | None]:
        if self.rank.global_rank not in members:
            return dist.GroupMember.NON_GROUP_MEMBER, None
        group = _core.new_group(self.rank, members)
        self.register_group(group, members, group.group_name)
        return group, self._store


class _ThreadState(threading.local):
    current: ProcessGroupState | None = None


_thread_state = _ThreadState()


def get_current_state() -> ProcessGroupState | None:
    return _thread_state.current


def set_current_state(state: ProcessGroupState, for_all_threads: bool) -> None:
    state.fields["pg_coalesce_state"].clear()  # A failed run may have left a batch open.
    _thread_state.current = state
    if for_all_threads:
        _ThreadState.current = state


def clear_current_state() -> None:
    _thread_state.current = None


def _make_per_rank_property(name: str, original: Any) -> property:
    def get_value(self: object) -> Any:
        state = _thread_state.current
        return original.fget(self) if state is None else state.fields[name]

    def set_value(self: object, value: object) -> None:
        if _thread_state.current is None:
            original.fset(self, value)
        else:
            _thread_state.current.fields[name] = value

    return property(get_value, set_value)


def _patch_new_group(original: Callable[..., Any]) -> Callable[..., Any]:
    """Creates a rank's new groups on its mesh, regardless of the requested backend."""

    @functools.wraps(original)
    def create_group(size: int, rank: int, members: list[int], *args: Any, **kwargs: Any) -> Any:
        if _thread_state.current is None:
            return original(size, rank, members, *args, **kwargs)
        return _thread_state.current.new_group(members)

    return create_group


def _patch_work_to_release_gil(work_class: Any) -> None:
    """Unpatched, `is_completed` and `get_future` hold the GIL, which a peer thread rank needs."""
    is_completed, get_future = work_class.is_completed, work_class.get_future

    def poll_work(self: dist.Work) -> bool:
        return is_completed(self) if _thread_state.current is None else _core.is_completed(self)

    def wait_for_future(self: dist.Work) -> Any:
        if _thread_state.current is not None:
            self.wait()
        return get_future(self)

    work_class.is_completed, work_class.get_future = poll_work, wait_for_future


def _skip_on_thread_ranks(original: Callable[[], None]) -> Callable[[], None]:
    """Wraps the function with which fake tensors, and so DTensor, install a no-op CUDA guard.

    A CUDA build of PyTorch 2.10 registers a thread-local guard for the entire process, and
    crashes once that thread has exited.
    """

    def call_original() -> None:
        if _thread_state.current is _ThreadState.current:
            original()

    return call_original


def _check_private_api() -> None:
    world_class = type(getattr(_c10d, "_world", None))
    changed_names = [
        f"_world.{name}"
        for name in _FIELD_NAMES
        if not isinstance(getattr(world_class, name, None), property)
    ]
    helper = getattr(_c10d, "_new_process_group_helper", lambda: None)
    if list(inspect.signature(helper).parameters)[:5] != _HELPER_PARAMETERS:
        changed_names.append("_new_process_group_helper")
    if changed_names:
        raise RuntimeError(
            f"shardcheck cannot run ranks on PyTorch {torch.__version__}, in which these private "
            f"torch.distributed APIs have changed: {', '.join(changed_names)}. Update shardcheck."
        )


@functools.cache
def install_patches() -> None:
    _check_private_api()
    world_class = type(_c10d._world)
    for name in _FIELD_NAMES:
        setattr(world_class, name, _make_per_rank_property(name, getattr(world_class, name)))
    _c10d._new_process_group_helper = _patch_new_group(_c10d._new_process_group_helper)
    _patch_work_to_release_gil(dist.Work)
    extension: Any = torch._C
    extension._ensureCUDADeviceGuardSet = _skip_on_thread_ranks(extension._ensureCUDADeviceGuardSet)


def preload_dynamo() -> None:
    """Imports `torch._dynamo` before forking, which saves seconds in every rank that uses it."""
    importlib.import_module("torch._dynamo")


def get_default_store() -> Store:
    store: Store = _c10d._get_default_store()
    return store
