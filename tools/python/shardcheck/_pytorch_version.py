"""Imports PyTorch, and rejects any release but the one that the package was compiled against."""

from shardcheck._built import TORCH_VERSION, VERSION

__all__ = ["VERSION"]


def _get_release(version: str) -> str:
    """Strips the local version, as in 2.10.0+cpu: all builds of a release have one ABI."""
    return version.partition("+")[0]


_INSTALL_TORCH = f"pip install torch=={_get_release(TORCH_VERSION)}"

try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError(
        f"shardcheck needs the PyTorch that it was compiled against. Run:\n    {_INSTALL_TORCH}"
    ) from error

if _get_release(torch.__version__) != _get_release(TORCH_VERSION):
    raise ImportError(
        f"shardcheck was compiled against PyTorch {TORCH_VERSION}, but {torch.__version__} is "
        "installed. Compile it again:\n"
        "    pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps "
        "<shardcheck's directory or URL>\n"
        f"or reinstall the original version:\n    {_INSTALL_TORCH}"
    )
