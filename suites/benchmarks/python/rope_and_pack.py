"""Times RoPE and packing against plain PyTorch in fp64, both called from Python.

The sizes and the baselines match those of reference_benchmark.
"""

from collections.abc import Callable

import torch
from timing import measure_min_seconds
from torch import Tensor

import shardcheck

SIZES = [(2, 17, 8, 16), (4, 500, 8, 64), (2, 4096, 8, 128), (2000, 12, 2, 32)]
ReferenceAndBaseline = tuple[Callable[[], Tensor], Callable[[], Tensor]]


def compute_angles(positions: Tensor, head_dim: int) -> Tensor:
    return positions[:, None, None] * 1e4 ** (torch.arange(0, head_dim, 2).double() / -head_dim)


def make_rope_half(x: Tensor, lens: list[int]) -> ReferenceAndBaseline:
    positions = torch.arange(x.shape[1])

    def run_baseline() -> Tensor:
        angles = compute_angles(positions, x.shape[3])
        cos, sin = torch.stack([angles.cos(), angles.sin()]).repeat(1, 1, 1, 2)
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    return lambda: shardcheck.apply_rope(x, positions, {"pairing": "half"}), run_baseline


def make_rope_interleaved(x: Tensor, lens: list[int]) -> ReferenceAndBaseline:
    positions = torch.arange(x.shape[1])

    def run_baseline() -> Tensor:
        angles = compute_angles(positions, x.shape[3])
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.complex(angles.cos(), angles.sin())).flatten(-2)

    return lambda: shardcheck.apply_rope(x, positions, {"pairing": "interleaved"}), run_baseline


def compute_token_indices(x: Tensor, lens: list[int]) -> Tensor:
    return (torch.arange(x.shape[1]) < torch.tensor(lens)[:, None]).flatten().nonzero().flatten()


def make_pack(x: Tensor, lens: list[int]) -> ReferenceAndBaseline:
    return (
        lambda: shardcheck.pack(x, lens),
        lambda: x.flatten(0, 1).index_select(0, compute_token_indices(x, lens)),
    )


def make_unpack(x: Tensor, lens: list[int]) -> ReferenceAndBaseline:
    packed = shardcheck.pack(x, lens)

    def run_baseline() -> Tensor:
        padded = torch.zeros_like(x)
        padded.flatten(0, 1).index_copy_(0, compute_token_indices(x, lens), packed)
        return padded

    return lambda: shardcheck.unpack(packed, lens), run_baseline


def measure_speedup(
    function: Callable[[Tensor, list[int]], ReferenceAndBaseline], size: tuple[int, ...]
) -> float:
    batch, seq_len = size[:2]
    lens = [seq_len, *torch.randint(seq_len // 2, seq_len + 1, [batch - 1]).tolist()]
    run_reference, run_baseline = function(torch.randn(size, dtype=torch.float64), lens)
    torch.testing.assert_close(run_reference(), run_baseline())
    seconds = measure_min_seconds([run_reference, run_baseline], round_count=5)
    return seconds[1] / seconds[0]


if __name__ == "__main__":
    torch.manual_seed(0)
    print("\n| Function |", *(" x ".join(map(str, size)) + " |" for size in SIZES))
    print("|---" * (1 + len(SIZES)) + "|")
    for function in (make_rope_half, make_rope_interleaved, make_pack, make_unpack):
        cells = (f"{measure_speedup(function, size):.1f}x |" for size in SIZES)
        print(f"| {function.__name__.removeprefix('make_')} |", *cells)
