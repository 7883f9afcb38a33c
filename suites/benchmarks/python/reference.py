"""Times the reference against PyTorch's fp64 attention, both called from Python.

The grid and the baselines match those of reference_benchmark.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from timing import measure_min_seconds
from torch import Tensor

import shardcheck

PATTERNS = ("full", "causal", "window", "documents")
DOCUMENT_WEIGHTS = (2, 5, 3, 7, 4, 2, 6, 3)


def make_case(pattern: str, seq_len: int) -> dict[str, Any]:
    lengths = [seq_len * n // 32 for n in DOCUMENT_WEIGHTS] if pattern == "documents" else [seq_len]
    window = [seq_len // 8 - 1 if pattern == "window" else -1, -1]
    mask = {"causal": pattern != "full", "window": window}
    return {"seq_lens": lengths, "layout": "thd", "mask": mask}


def generate_chunks(
    case: dict[str, Any], chunk_size: int
) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Yields the queries, keys and mask of each call. A window is fastest in query chunks."""
    left_window, start = case["mask"]["window"][0], 0
    for length in case["seq_lens"]:
        if left_window < 0:
            yield slice(start, start + length), slice(start, start + length), None
        for first in range(0, length if left_window >= 0 else 0, chunk_size):
            queries = torch.arange(first, min(first + chunk_size, length))
            keys = torch.arange(max(first - left_window, 0), int(queries[-1]) + 1)
            visible = (keys <= queries[:, None]) & (keys >= queries[:, None] - left_window)
            spans = (slice(int(index[0]), int(index[-1]) + 1) for index in (queries, keys))
            yield next(spans), next(spans), torch.where(visible, 0, -torch.inf).double()
        start += length


def make_baseline(case: dict[str, Any], inputs: list[Tensor], chunk_size: int) -> Callable[[], Any]:
    backward = len(inputs) == 4
    calls = []
    for queries, keys, mask in generate_chunks(case, chunk_size):
        spans = zip(inputs, (queries, keys, keys, queries), strict=False)
        chunks = [x[span].transpose(0, 1)[None].contiguous() for x, span in spans]
        calls.append(([x.requires_grad_(backward) for x in chunks[:3]], chunks[3:], mask))

    def run_baseline() -> list[Tensor]:
        outs = []
        for qkv, dout, mask in calls:
            causal = case["mask"]["causal"] and mask is None
            outs.append(F.scaled_dot_product_attention(*qkv, mask, is_causal=causal))
            if dout:
                torch.autograd.grad(outs[-1], qkv, dout)
        return outs

    return run_baseline


def measure_speedups(
    pattern: str, seq_len: int, head_dim: int, backward: bool, round_count: int
) -> list[float]:
    case, heads = make_case(pattern, seq_len), 4 if seq_len == 4096 else 8
    bf16_inputs = [*torch.randn(3 + backward, seq_len, heads, head_dim).bfloat16()]
    fp64_inputs = [x.double() for x in bf16_inputs]
    strided_inputs = [*torch.stack(fp64_inputs[:3], 2).unbind(2), *fp64_inputs[3:]]
    input_sets = fp64_inputs, bf16_inputs, strided_inputs
    references = [lambda x=x: shardcheck.attention(case, *x) for x in input_sets]
    chunk_sizes = (32, 64, 128, 256) if pattern == "window" else (seq_len,)
    baselines = [make_baseline(case, fp64_inputs, chunk_size) for chunk_size in chunk_sizes]
    torch.testing.assert_close(torch.cat(baselines[0](), 2)[0].transpose(0, 1), references[0]().out)
    seconds = measure_min_seconds(references + baselines, round_count)
    return [min(seconds[len(references) :]) / time for time in seconds[: len(references)]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 1024, 4096])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("\nSpeedup of the reference over PyTorch, from Python\n")
    print("| Mask | Tokens | head_dim | Backward | fp64 | bf16 | Strided |\n" + "|---" * 7 + "|")
    table = []
    for config in itertools.product(PATTERNS, options.tokens, (64, 128), (False, True)):
        table.append(measure_speedups(*config, options.rounds))
        print("|", *(f"{x} |" for x in config), *(f"{x:.2f} |" for x in table[-1]), flush=True)
    for name, summarize in (("geometric mean", statistics.geometric_mean), ("lowest", min)):
        print(f"| {name} | | | |", *(f"{summarize(x):.2f} |" for x in zip(*table, strict=True)))
