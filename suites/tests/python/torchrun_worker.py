"""The program of each process of a test's torchrun job: torchrun_worker.py BACKEND DEVICE."""

import functools
import sys

import torch
import torch.distributed as dist
from implementations import all_gather, sees_padding

import shardcheck
from shardcheck.__main__ import run_command

backend, device = sys.argv[1:]
check = functools.partial(shardcheck.check, device=device)
dist.init_process_group(backend)
case = {"seq_lens": [7], "mesh": 3, "backward": True, "mask": {"causal": True}}
report = check(all_gather, [case, case | {"mesh": 2}, case | {"mesh": 4}])
assert report.ok and report.cases == 3 and "ran on the simulated mesh" in str(report), report
assert check(sees_padding, "seq_lens=7 mesh=4", shrink=False).verdict == "wrong"
assert check(sees_padding, "seq_lens=7 mesh=3").verdict == "wrong"
assert "ZeroDivisionError" in str(check(lambda x: 1 / 0, case, shrink=False))

for name in ("implementations.py:all_gather", "ring"):
    arguments = ["run", name, "seq_lens=7", "mesh=3", "--backend", "gloo"]
    assert backend != "gloo" or run_command(arguments) == 0

job_rank = dist.get_rank()
assert shardcheck.run_ranks(lambda rank: job_rank, 3, device=device).results == [0, 1, 2]
rank_count = torch.ones(1, device=device)
dist.all_reduce(rank_count)
assert rank_count.item() == 3
print("checked")
dist.destroy_process_group()
