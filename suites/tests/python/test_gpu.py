"""Tests that need a GPU, and are skipped without one."""

import math

import pytest
import torch
from implementations import all_gather, sees_padding
from test_kernels import OPS

import shardcheck

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")


@pytest.mark.parametrize("backend", [None, "threads"])
def test_check_on_cuda_passes_correct_code_and_finds_fault(backend):
    report = shardcheck.check(all_gather, shardcheck.sweep(all_gather)[::8], None, backend, "cuda")
    assert report.ok, report
    report = shardcheck.check(sees_padding, "seq_lens=7 mesh=2", None, backend, "cuda")
    assert report.failures[0].cause == "sees-padding", report


def test_cpu_ranks_work_once_cuda_has_started():
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    assert shardcheck.check(all_gather, "seq_lens=7 mesh=2 backward=true")


def test_tf32_is_off_unless_declared():
    def run_eager(x):
        q, k, v = (t.transpose(1, 2) for t in (x.q, x.k, x.v))
        return ((q @ k.mT * x.scale).softmax(-1) @ v).transpose(1, 2)

    def run_eager_with_tf32(x):
        torch.backends.cuda.matmul.allow_tf32 = True
        return run_eager(x)

    def get_verdict(function, tf32):
        case = "seq_lens=256 mesh=1 dtype=fp32 head_dim=64 backward=true"
        contract = {"precision": {"tf32": tf32}}
        return shardcheck.check(function, case, contract, "threads", "cuda", shrink=False).verdict

    assert get_verdict(run_eager, tf32=False) == get_verdict(run_eager, tf32=True) == "pass"
    assert get_verdict(run_eager_with_tf32, tf32=False) == "wrong"
    assert get_verdict(run_eager_with_tf32, tf32=True) == "pass"


def test_equivalence_on_cuda_passes():
    equivalence = shardcheck.Equivalence(
        single=lambda x: x["a"] @ x["b"],
        sharded=lambda x: x["a"] @ x["b"],
        sizes={"inner": shardcheck.Size(1, 12)},
        inputs={
            "a": shardcheck.Input([5, "inner"], "shard(1)"),
            "b": shardcheck.Input(["inner", 3], "shard(0)"),
        },
        outputs={"out": shardcheck.Output("partial")},
        meshes=[2, 3],
    )
    report = shardcheck.check_equivalent(equivalence, backend="threads", device="cuda")
    assert report.ok, report


@pytest.mark.parametrize("masks_one_row", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len"), [(40, 24), (24, 40)])
@pytest.mark.parametrize("name", OPS)
def test_cpu_fallback_matches_cuda_kernel(name, q_len, kv_len, masks_one_row):
    case = {"seq_lens": [q_len] * 2, "kv_lens": [kv_len] * 2, "layout": "bhsd", "dtype": "fp16"}
    *inputs, dout = shardcheck.make_inputs(case | {"backward": True})

    def compute_outputs(device):
        q, k, v = (t.detach().to(device).requires_grad_() for t in inputs)
        options = {"is_causal": True}
        if masks_one_row and name != "flash":
            options = {"bias": q.new_zeros(2, 4, q_len, kv_len)}
            options["bias"][:, :, 1] = -math.inf
        out, lse, *_ = OPS[name](q, k, v, **options)
        return [t.cpu() for t in (out, lse, *torch.autograd.grad(out, (q, k, v), dout.to(device)))]

    torch.testing.assert_close(
        compute_outputs("cpu"), compute_outputs("cuda"), atol=5e-3, rtol=5e-3
    )


def test_torchrun_with_nccl_passes_on_three_ranks(python):
    launcher = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=3"
    result = python("-m", *launcher.split(), "torchrun_worker.py", "nccl", "cuda")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("checked") == 3
