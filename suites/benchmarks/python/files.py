"""Times `shardcheck compare` against plain PyTorch, both in this process after warm-up."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from timing import measure_min_seconds
from torch import Tensor

from shardcheck.__main__ import run_command

SIZES = [(61, 8, 16), (509, 8, 64), (1531, 6, 80), (4099, 4, 128)]
OUTPUT_NAMES = ("out", "dq", "dk", "dv")


def compute_attention(inputs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    qkv = [inputs[name].to(dtype).requires_grad_("dout" in inputs) for name in "qkv"]
    out = F.scaled_dot_product_attention(*qkv, is_causal=True)
    gradients = torch.autograd.grad(out, qkv, inputs["dout"].to(dtype)) if "dout" in inputs else ()
    return dict(zip(OUTPUT_NAMES, (out.detach(), *gradients), strict=False))


def compare_with_pytorch() -> None:
    results = load_file("out.safetensors")
    inputs = load_file("in/normal.safetensors")
    for name, expected in compute_attention(inputs, torch.float64).items():
        assert torch.allclose(results[name].double(), expected, 0.02, 0.02)


@contextlib.contextmanager
def suppress_stdout() -> Iterator[None]:
    """Redirects file descriptor 1, because the command bypasses `sys.stdout`."""
    saved_descriptor = os.dup(1)
    with open(os.devnull, "w") as devnull:
        os.dup2(devnull.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


def measure_speedup(seq_len: int, heads: int, head_dim: int, backward: bool) -> float:
    case = f"seq_lens={seq_len} heads={heads} head_dim={head_dim} backward={backward} mesh=4"

    def run_subcommand(name: str, options: str) -> None:
        assert run_command(f"{name} {case} layout=bhsd mask.causal=true {options}".split()) == 0

    def compare_with_shardcheck() -> None:
        run_subcommand("compare", "--inputs in/normal.safetensors --outputs out.safetensors")

    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), suppress_stdout():
        run_subcommand("inputs", "-o in")
        results = compute_attention(load_file("in/normal.safetensors"), torch.float32)
        outputs = {name: x.bfloat16().contiguous() for name, x in results.items()}
        save_file(outputs, "out.safetensors")
        calls = [compare_with_shardcheck, compare_with_pytorch]
        shardcheck_seconds, pytorch_seconds = measure_min_seconds(calls)
    return pytorch_seconds / shardcheck_seconds


if __name__ == "__main__":
    print("\nSpeedup of `compare` over PyTorch\n")
    print("| Tokens | Heads | Forward | With backward |\n|---|---|---|---|", flush=True)
    for seq_len, heads, head_dim in SIZES:
        cells = (
            f"{measure_speedup(seq_len, heads, head_dim, backward):.1f}x |"
            for backward in (False, True)
        )
        print(f"| {seq_len} | {heads} of {head_dim} |", *cells, flush=True)
