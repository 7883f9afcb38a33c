"""Describes any sharded function and its unsharded version."""

import dis
import sysconfig
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Any, TypeAlias

import torch

from shardcheck import _core
from shardcheck._serialization import Fields, Mesh, to_local_tensor

Results: TypeAlias = torch.Tensor | Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Size:
    """A size that a sweep samples from [min, max]. A case sets it under "sizes"."""

    min: int = 1
    max: int = 24
    multiple: int = 1
    divides_by: str | None = None
    """Constrains the size to a multiple of this mesh axis's size, or with "" of the world size."""
    usual: int | None = None
    """The value for a case that omits the size. By default the largest valid one."""


@dataclass(frozen=True)
class Input:
    """An input or a parameter, with values from N(mean, scale^2)."""

    shape: Sequence[int | str]
    """The global shape. A string names a size."""
    placement: str = "replicate"
    """Such as "shard(1)", "shard(0,zigzag)", "partial" or "context:shard(0)+tensor:partial"."""
    grad_placement: str | None = None
    """The gradient's placement: "partial" if the ranks leave its all-reduce to the caller."""
    scale: float = 1.0
    mean: float = 0.0
    make: Callable[[int], torch.Tensor] | None = None
    """Generates the global tensor from a seed, in any dtype, instead of sampling it."""
    keeps_dtype: bool = False
    """If true, the tensor is not cast to the case's dtype, and has no gradient."""
    differentiable: bool = True
    exact_grad: bool = False
    """Compares the gradient with zero tolerance, for code that only moves data."""
    fill: float = 0.0
    """The value of shard padding."""


@dataclass(frozen=True)
class Output:
    """An output's placement and comparison options."""

    placement: str = "replicate"
    grad_placement: str | None = None
    """The placement of the output gradient that the ranks receive."""
    exact: bool = False
    """Compares with zero tolerance, for code that only moves data."""
    judged: torch.Tensor | None = None
    """A bool mask that broadcasts to the output: false where elements are not compared."""


@dataclass(frozen=True, kw_only=True)
class Equivalence:
    """A sharded function and the unsharded function that it must equal.

        Equivalence(
            single=lambda x: x["a"] @ x["b"],
            sharded=row_parallel_matmul,
            sizes={"inner": Size(1, 24)},
            inputs={"a": Input([5, "inner"], "shard(1)"), "b": Input(["inner", 3], "shard(0)")},
        )

    Both return a dict of outputs, or a tensor if there is only one. Gradients come from autograd,
    unless the dict has them as "NAME.grad". `inputs` and `outputs` may be functions of the case,
    which exclude it from a sweep with their own `raise ValueError`.
    """

    single: Callable[[_core.FunctionCall], Results]
    """Runs in this process: in fp64 for the reference, in the case's dtype for the tolerance."""
    sharded: Callable[[_core.RankCall], Results]
    inputs: Mapping[str, Input] | Callable[[Fields], Mapping[str, Input]]
    outputs: Mapping[str, Output] | Callable[[Fields], Mapping[str, Output]] = field(
        default_factory=lambda: {"out": Output()}
    )
    sizes: Mapping[str, Size] = field(default_factory=dict)
    contract: Fields = field(default_factory=dict)
    """By default fp32, bf16 and fp16, with backward."""
    meshes: Sequence[Mesh] = ()
    """The meshes of a sweep. By default 1 to 8 ranks, on the contract's axes."""
    takes_sequences: bool = False
    """Whether the function reads a case's attention fields, which are then swept and shrunk."""
    truth: Callable[[_core.FunctionCall], Results] | None = None
    """Replaces `single` as the fp64 reference, for code that cannot run in fp64."""
    name: str = ""
    """By default the name of `sharded`."""

    @staticmethod
    def _is_case_rejection(trace: TracebackType) -> bool:
        """Returns whether `trace` ends at a `raise` statement of the user's code.

        A ValueError from an operation or from a library is a bug in `inputs` or `outputs`.
        """
        frames = [
            frame for frame, _ in traceback.walk_tb(trace) if frame.f_globals is not globals()
        ]
        while trace.tb_next:
            trace = trace.tb_next
        code = trace.tb_frame.f_code
        if trace.tb_frame not in frames:
            return False
        packages = {f.f_globals.get("__name__", "").split(".")[0] for f in (frames[0], frames[-1])}
        library_directories = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
        is_library = len(packages) > 1 and code.co_filename.startswith(library_directories)
        return not is_library and dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"

    def _resolve_outputs(self, case: Fields) -> dict[str, Output]:
        return dict(self.outputs(case) if callable(self.outputs) else self.outputs)

    def _resolve_signature(self, case: Fields) -> tuple[dict[str, Input], dict[str, Output]]:
        def resolve_size(size: int | str) -> int:
            if isinstance(size, str) and size not in case["sizes"]:
                hint = _core.format_suggestion(size, [*self.sizes])
                raise ValueError(f"unknown size '{size}'{hint}")
            return int(case["sizes"][size] if isinstance(size, str) else size)

        inputs = self.inputs(case) if callable(self.inputs) else self.inputs
        inputs = {
            name: replace(x, shape=[*map(resolve_size, x.shape)]) for name, x in inputs.items()
        }
        return inputs, self._resolve_outputs(case)

    def _call_function(
        self, function: Callable[[Any], Results], x: _core.FunctionCall
    ) -> dict[str, Any]:
        results = function(x)
        if not isinstance(results, Mapping):
            names = list(self._resolve_outputs(x.case) if callable(self.outputs) else self.outputs)
            if len(names) != 1:
                raise TypeError(f"The function must return a dict with the outputs {names}")
            results = {names[0]: results}
        return {name: to_local_tensor(result, name) for name, result in results.items()}
