"""Checks context-parallel attention against an fp64 reference, on a simulated mesh.

def my_attention(x):  # x.q, x.k, x.v, x.group, x.q_index, x.kv_index, x.case
    ...               # returns out, or (out, lse)

report = shardcheck.check(my_attention)
assert report.ok, str(report)
"""

# Must be first: it loads the PyTorch libraries that the compiled module links to.
from shardcheck._pytorch_version import VERSION as __version__  # isort: skip
from shardcheck._check import check, check_equivalent, sweep
from shardcheck._core import Call, FunctionCall, Rank, RankCall, Shard, Trace
from shardcheck._equivalence import Equivalence, Input, Output, Size
from shardcheck._kernels import use_cpu_kernels
from shardcheck._launch.run_ranks import RunResult, run_ranks
from shardcheck._pytest import suite
from shardcheck._reference import (
    AttentionResult,
    apply_rope,
    attention,
    make_inputs,
    pack,
    qwen_image_positions,
    unpack,
)
from shardcheck._report import Failure, Report, load_report
from shardcheck._sharding import Sharding, gather_rows, index_maps, take_rows
from shardcheck._target import contract

__all__ = [
    "AttentionResult",
    "Call",
    "Equivalence",
    "Failure",
    "FunctionCall",
    "Input",
    "Output",
    "Rank",
    "RankCall",
    "Report",
    "RunResult",
    "Shard",
    "Sharding",
    "Size",
    "Trace",
    "__version__",
    "apply_rope",
    "attention",
    "check",
    "check_equivalent",
    "contract",
    "gather_rows",
    "index_maps",
    "load_report",
    "make_inputs",
    "pack",
    "qwen_image_positions",
    "run_ranks",
    "suite",
    "sweep",
    "take_rows",
    "unpack",
    "use_cpu_kernels",
]
