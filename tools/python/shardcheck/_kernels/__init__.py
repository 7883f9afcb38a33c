"""CPU fallbacks for attention kernels that exist only on CUDA."""

import importlib
import importlib.util
import sys
import warnings
from pathlib import Path

import torch

from shardcheck._kernels import aten, flash_ops

_SHIM_DIRECTORY = Path(__file__).resolve().parent / "flash_attn_shim"
_libraries: list[torch.library.Library] = []


def is_enabled() -> bool:
    return bool(_libraries)


def use_cpu_kernels() -> None:
    """Registers CPU fallbacks for CUDA-only attention kernels.

    Covers aten's flash, memory-efficient and cuDNN ops, and `flash_attn`'s dense and varlen
    functions, forward and backward. Call it before importing a library that looks for `flash_attn`.

    Existing kernels are never replaced: an op gains a CPU kernel only if it has none, and
    `flash_attn` is supplied only if it is not installed. `Report.notes` lists the fallbacks used.
    """
    if is_enabled():
        return
    _register_cpu_kernels("aten", aten.KERNELS)
    spec = importlib.util.find_spec("flash_attn")
    if spec is None:
        sys.path.append(str(_SHIM_DIRECTORY))
    elif not str(spec.origin).startswith(str(_SHIM_DIRECTORY)):
        try:
            importlib.import_module("flash_attn.flash_attn_interface")
        except ImportError as error:
            warnings.warn(f"flash_attn has no CPU fallbacks: import failed: {error}", stacklevel=2)
        else:
            _register_cpu_kernels("flash_attn", flash_ops.KERNELS)


def _register_cpu_kernels(namespace: str, kernels: dict[str, object]) -> None:
    library = torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]
    _libraries.append(library)  # Garbage collection would deregister its kernels.
    for name, kernel in kernels.items():
        op = getattr(getattr(torch.ops, namespace), name, None)
        if op is not None and not op.default.has_kernel_for_dispatch_key(torch.DispatchKey.CPU):
            library.impl(name, kernel, "CPU")  # type: ignore[no-untyped-call]
