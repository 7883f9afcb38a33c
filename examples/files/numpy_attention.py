"""Sharded causal attention in NumPy, checked through safetensors files.

    shardcheck inputs seq_lens=13 mesh=3 dtype=fp32 mask.causal=true --per-rank -o in
    python numpy_attention.py in out
    shardcheck compare seq_lens=13 mesh=3 dtype=fp32 mask.causal=true --inputs in --outputs out

With --off-by-one, each query also attends to the next key.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

Tensors = dict[str, NDArray[Any]]


def compute_attention(local: Tensors, shards: list[Tensors], causal_offset: int) -> Tensors:
    """Attends `local`'s queries to all keys. Tensors are [batch, seq_len, heads, head_dim]."""
    k, v = (np.concatenate([shard[name] for shard in shards], axis=1) for name in "kv")
    kv_index = np.concatenate([shard["kv_index"] for shard in shards])
    scores = np.einsum("bqhd,bkhd->bhqk", local["q"], k) * k.shape[-1] ** -0.5
    scores = np.where(kv_index <= local["q_index"][:, None] + causal_offset, scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return {"out": np.ascontiguousarray(np.einsum("bhqk,bkhd->bqhd", weights, v))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", type=Path)
    parser.add_argument("outputs", type=Path)
    parser.add_argument("--off-by-one", action="store_true")
    args = parser.parse_args()
    args.outputs.mkdir(exist_ok=True)
    for rank0_path in args.inputs.glob("*.rank0.safetensors"):
        paths = sorted(args.inputs.glob(rank0_path.name.replace(".rank0.", ".rank*.")))
        shards = [load_file(path) for path in paths]
        for path, local in zip(paths, shards, strict=True):
            outputs = compute_attention(local, shards, int(args.off_by_one))
            save_file(outputs, args.outputs / path.name)


if __name__ == "__main__":
    main()
