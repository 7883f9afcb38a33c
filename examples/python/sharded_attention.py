"""Adapters for algorithms.py, which does not depend on shardcheck.

Try `shardcheck run examples/python/sharded_attention.py:ulysses`.
"""

from algorithms import ring_attention, split_evenly, ulysses_attention
from torch import Tensor

import shardcheck


@shardcheck.contract(heads_divisible=True, dtypes=["bf16", "fp32"], subgroups=True)
def ulysses(x: shardcheck.Shard) -> Tensor:
    return ulysses_attention(x.q, x.k, x.v, split_evenly(x.max_seqlen_q, x.group.size()), x.group)


@shardcheck.contract(dtypes=["bf16", "fp32"], subgroups=True)
def ring(x: shardcheck.Shard) -> Tensor:
    return ring_attention(x.q, x.k, x.v, split_evenly(x.max_seqlen_q, x.group.size()), x.group)
