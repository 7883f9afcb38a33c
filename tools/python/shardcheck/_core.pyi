from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from shardcheck._launch.config import Launcher

class Rank:
    """One rank's process groups and device."""

    group: ProcessGroup
    """All ranks of the mesh."""
    axes: dict[str, ProcessGroup]
    """The group along each named axis of the mesh."""
    global_rank: int
    device: torch.device

class Shard(Rank):
    """The argument of one rank's function: its tensors, groups and global token indices."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor | None
    case: dict[str, Any]
    """The case as a dict, with every key."""
    q_index: Tensor
    """1-D int64: the global index of each local query, or -1 for shard padding."""
    kv_index: Tensor
    request: int
    scale: float
    q_positions: Tensor
    """int64 [batch, tokens, axes]."""
    kv_positions: Tensor
    cu_seqlens_q: Tensor
    """Cumulative global query lengths without padding, int32."""
    cu_seqlens_kv: Tensor
    cu_seqlens_q_padded: Tensor
    cu_seqlens_kv_padded: Tensor
    max_seqlen_q: int
    max_seqlen_kv: int
    key_mask: Tensor
    """bool [batch, local keys]: false on shard padding, sequence padding and masked keys."""
    def mask(self, columns: Tensor | None = None) -> Tensor:
        """Returns bool [batch, heads or 1, local queries, columns]; by default for all keys."""
    def bias(self, columns: Tensor | None = None) -> Tensor:
        """Returns `mask(columns)` as an fp64 additive term, including bias and ALiBi."""

class FunctionCall:
    """The argument of the unsharded function."""

    case: dict[str, Any]
    dtype: torch.dtype
    inputs: dict[str, Tensor]
    def __getitem__(self, name: str) -> Tensor: ...
    def size(self, name: str) -> int: ...
    def dout(self, name: str, output: Tensor) -> Tensor: ...

class RankCall(FunctionCall, Rank):
    """The argument of the sharded function: one rank's shards and groups."""

    def index(self, name: str, dim: int) -> Tensor: ...

class Call:
    """One communication operation on one rank."""

    name: str
    bytes_sent: int
    bytes_received: int
    peers: list[int]
    group: str

class Trace:
    """Every rank's operations in one run, in order."""

    ranks: list[list[Call]]
    def count(self, rank: int, name: str) -> int: ...
    def bytes_sent(self, rank: int) -> int: ...
    def bytes_received(self, rank: int) -> int: ...
    def chrome_trace(self) -> str: ...

class RankFunctionHandle: ...

class CheckOptions:
    def __init__(
        self, launcher: Launcher, backend: str | None, device: torch.device | None, /
    ) -> None: ...

class CheckTarget:
    def make_rank_function(self) -> RankFunctionHandle: ...
    def generate_sweep(self, kind: str, seed: int, /) -> list[str]: ...
    def check(
        self,
        cases: str,
        options: CheckOptions,
        shrink: bool,
        format_repro: Callable[[str | None], str],
        /,
    ) -> tuple[str, str]: ...
    def check_as_test(
        self, cases: str, options: CheckOptions, name: str, command: str, program: str, /
    ) -> tuple[str, str]: ...

class Sharding:
    def __init__(self, shape: Sequence[int], placement: str, case: str, /) -> None: ...
    def shard(self, tensor: Tensor, rank: int, fill: float, /) -> Tensor: ...
    def reassemble(self, shards: Sequence[Tensor], /) -> Tensor: ...
    def reshape(self, shape: Sequence[int], /) -> tuple[str | None, str, list[int]]: ...

def make_attention_target(
    name: str, function: Callable[[Shard], list[Tensor | None]], contract: str, /
) -> CheckTarget: ...
def make_equivalence_target(
    name: str, spec: object, contract: str, meshes: list[str], /
) -> CheckTarget: ...
def run_command(
    arguments: list[str],
    load_target: Callable[[str], tuple[CheckTarget, Callable[[bool], Launcher]] | str | None],
    make_gloo_job_getter: Callable[[str], Callable[[], object]],
    spawn_arguments: list[str],
    /,
) -> int:
    """Runs the command, and returns its exit status.

    `load_target(name)` returns a target and `make_launcher(is_default_backend)`, an error message,
    or None for a name that is not Python's. The last two parameters apply to those other names.
    """

def serve_builtin_target() -> NoReturn: ...
def parse_case(text: str, /) -> str: ...
def to_key_value_args(text: str, /) -> list[str]: ...
def load_cases(path: str, /) -> list[str]: ...
def load_report(path: str, /) -> tuple[str, str]: ...
def format_suggestion(name: str, candidates: list[str], /) -> str: ...
def wrap_bytes_function(function: Callable[[Rank], bytes], /) -> RankFunctionHandle: ...
def run_rank_function(
    handle: RankFunctionHandle,
    launcher: Launcher,
    backend: str,
    device: torch.device,
    case: str,
    ordering: str,
    timeout_seconds: float,
    /,
) -> dict[str, Any]: ...
def serve_as_rank(
    load_rank: Callable[[bytes], tuple[object, RankFunctionHandle]], /
) -> NoReturn: ...
def get_mpi_world_size() -> int: ...
def add_warning(rank: Rank, text: str, /) -> None: ...
def new_group(rank: Rank, global_ranks: list[int], /) -> ProcessGroup: ...
def get_global_ranks(group: ProcessGroup, /) -> list[int]: ...
def is_completed(work: Work, /) -> bool: ...
def attention(
    case: str,
    tensors: Mapping[str, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dout: Tensor | None,
    /,
) -> list[Tensor]: ...
def get_attention_sizes(case: str, q: Tensor, k: Tensor, v: Tensor, /) -> dict[str, int]: ...
def make_inputs(case: str, /) -> list[Tensor]: ...
def apply_rope(case: str, x: Tensor, positions: Tensor, /) -> Tensor: ...
def qwen_image_positions(text_tokens: int, images: Sequence[Sequence[int]], /) -> Tensor: ...
def pack(x: Tensor, seq_lens: Sequence[int], layout: str, side: str) -> Tensor: ...
def unpack(x: Tensor, seq_lens: Sequence[int], layout: str, side: str) -> Tensor: ...
def index_maps(partition: str, length: int, world_size: int, /) -> list[list[int]]: ...
def take_rows(tensor: Tensor, axis: int, index: list[int], fill: float, /) -> Tensor: ...
def gather_rows(
    shards: Sequence[Tensor], axis: int, indices: list[list[int]], length: int, /
) -> Tensor: ...
