import functools
import json
import os
import signal

import pytest
import torch
import torch.distributed as dist
from implementations import all_gather, attend, caches_world_size, sees_padding
from sharded_attention import ring, ulysses

import shardcheck

UNEVEN_CASE = {"seq_lens": [7], "mesh": 3, "heads": 3}


def test_sweep_passes_code_on_the_default_group():
    sweep = shardcheck.sweep(all_gather)
    assert len(sweep) > 200 and {case["mesh"] for case in sweep} == set(range(1, 9))
    report = shardcheck.check(all_gather, sweep[::7])
    assert report.ok and report.verdict == "pass", report
    assert report.cases == len(sweep[::7]) and report.runs > report.cases
    assert "subgroups" in report.not_tried and "backward" not in report.not_tried
    assert str(report).startswith("PASS  all_gather")


@pytest.mark.parametrize("backend", ["processes", "threads"])
@pytest.mark.parametrize("impl", [ulysses, ring])
def test_examples_pass(impl, backend):
    cases = [UNEVEN_CASE, UNEVEN_CASE | {"seq_lens": [2], "first_rank": 2, "dtype": torch.float32}]
    report = shardcheck.check(impl, cases, backend=backend)
    assert report.ok and report.cases == 2, report


@pytest.mark.parametrize("first_rank", [0, 2])
def test_not_tried_lists_subgroups_unless_a_case_sets_first_rank(first_rank):
    report = shardcheck.check(ring, UNEVEN_CASE | {"first_rank": first_rank})
    assert ("subgroups" in report.not_tried) == (first_rank == 0)


def test_fault_is_shrunk_and_repro_runs():
    report = shardcheck.check(sees_padding, "seq_lens=11 mesh=3")
    assert not report and report.verdict == "wrong"
    (failure,) = report.failures
    assert failure.case["mesh"] == 2 and failure.case["seq_lens"][0] <= 3
    assert json.loads(report.json)["failures"][0]["case"] == failure.case
    assert eval(failure.repro).verdict == "wrong"


def test_repro_of_unnamed_callable_is_valid_python():
    wrapper = functools.partial(sees_padding)
    reports = [
        shardcheck.check(lambda x: sees_padding(x), "seq_lens=3", shrink=False),
        shardcheck.check(wrapper, "seq_lens=3", shrink=False),
    ]
    assert reports[1].failures[0].repro.startswith("shardcheck.check(wrapper, ")
    for report in reports:
        assert eval(report.failures[0].repro).verdict == "wrong"


def test_subgroup_detects_group_rank_used_as_global_rank():
    def swap_kv(x):
        peer_kv = [torch.empty_like(x.k), torch.empty_like(x.v)]
        peer = 1 - x.group.rank()
        ops = [dist.P2POp(dist.isend, t, peer, x.group) for t in (x.k, x.v)]
        ops += [dist.P2POp(dist.irecv, t, peer, x.group) for t in peer_kv]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        return attend(x.q, torch.cat([x.k, peer_kv[0]], 1), torch.cat([x.v, peer_kv[1]], 1))

    assert shardcheck.check(swap_kv, {"seq_lens": [4]}).ok
    report = shardcheck.check(swap_kv, {"seq_lens": [4], "first_rank": 2}, shrink=False)
    assert report.verdict == "crashed" and "subgroup that starts at rank 2" in str(report)
    assert any(case.get("first_rank") for case in shardcheck.sweep({"subgroups": True}))
    assert not any(case.get("first_rank") for case in shardcheck.sweep())


def test_cached_group_stays_valid_across_meshes():
    cached_groups = []

    def caches_group(x):
        if not cached_groups:
            cached_groups.append(dist.new_group())
        assert cached_groups[0].size() == x.group.size() == int(os.environ["WORLD_SIZE"])
        dist.barrier(cached_groups[0])
        return ring(x)

    cases = [{"seq_lens": [5], "mesh": mesh} for mesh in (2, 3, 2)]
    assert shardcheck.check(caches_group, cases).ok
    assert cached_groups == [] and not dist.is_initialized()


@pytest.mark.parametrize("backend", ["processes", "spawn"])
def test_cached_world_size_passes_across_meshes(backend):
    cases = [{"seq_lens": [5], "mesh": mesh} for mesh in (2, 3, 2)]
    report = shardcheck.check(caches_world_size, cases, backend=backend)
    assert report.ok and report.cases == 3, report


def test_shard_has_all_case_keys_and_local_indices():
    def check_shard(x):
        assert x.case["mask"]["causal"] is False and x.case["rope"] is None
        assert x.case["kv_heads"] == 4 and x.case["partition"] == "padded"
        assert x.q_index.tolist() == [[0, 1], [2, -1]][dist.get_rank()]
        assert x.key_mask.tolist() == [(x.kv_index >= 0).tolist()]
        assert x.cu_seqlens_q.tolist() == [0, 3] and x.scale == 0.25 and x.dout is None
        return all_gather(x)

    report = shardcheck.check(check_shard, {"seq_lens": [3]}, {"partition": "padded"})
    assert report.ok, report


def test_partial_inherits_contract():
    partial = functools.partial(all_gather)
    assert shardcheck.sweep(partial) == shardcheck.sweep(all_gather)
    shardcheck.contract(partition="padded")(partial)
    assert shardcheck.sweep(partial) == shardcheck.sweep({"partition": "padded"})


def test_shifted_lse_is_wrong():
    def attend_with_lse(shift, x):
        scores = torch.einsum("bqhd,bkhd->bhqk", x.q.float(), x.k.float()) * x.scale
        return attend(x.q, x.k, x.v), scores.logsumexp(-1) + shift

    case = {"seq_lens": [5], "mesh": 1}
    assert shardcheck.check(functools.partial(attend_with_lse, 0), case).ok
    report = shardcheck.check(functools.partial(attend_with_lse, 1), case, shrink=False)
    assert report.verdict == "wrong"


def fails_on_rank_one(x):
    if dist.get_rank() == 1:
        raise KeyError("injected")
    return all_gather(x)


class FailingBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q):
        return q.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.no_such_method()


def receives_without_sender(x):
    if dist.get_rank() == 0:
        dist.recv(torch.empty(1), src=1)
    return x.q


def segfaults(x):
    os.kill(os.getpid(), signal.SIGSEGV)


@pytest.mark.parametrize(
    ("impl", "backend", "verdict", "fragments"),
    [
        (fails_on_rank_one, "processes", "crashed", ["Rank 1", 'raise KeyError("injected")']),
        (fails_on_rank_one, "threads", "crashed", ["Rank 1", 'raise KeyError("injected")']),
        (lambda x: FailingBackward.apply(x.q), "processes", "crashed", ["grad.no_such_method()"]),
        (lambda x: FailingBackward.apply(x.q), "threads", "crashed", ["grad.no_such_method()"]),
        (receives_without_sender, "processes", "deadlock", ["dist.recv(torch.empty(1), src=1)"]),
        (receives_without_sender, "threads", "deadlock", ["dist.recv(torch.empty(1), src=1)"]),
        (segfaults, "processes", "crashed", ["SIGSEGV", "in segfaults"]),
        (lambda x: exit(0), "processes", "crashed", ["SystemExit"]),
        (lambda x: None, "processes", "crashed", ["returned NoneType for out"]),
        (lambda x: (x.q, x.q, x.q), "processes", "crashed", ["returned 3 values"]),
    ],
)
def test_failure_report_has_traceback(impl, backend, verdict, fragments):
    case = {"seq_lens": [4], "backward": True}
    report = shardcheck.check(impl, case, backend=backend, shrink=False)
    assert report.verdict == verdict
    assert all(fragment in str(report) for fragment in fragments), report


def test_spawn_backend_runs_closure():
    factor = torch.ones(())
    report = shardcheck.check(lambda x: ring(x) * factor, "seq_lens=5 mesh=2", backend="spawn")
    assert report.ok, report


def test_spawn_backend_inherits_no_state_and_reports_crash(monkeypatch):
    monkeypatch.setattr(torch, "set_in_parent", True, raising=False)
    run = shardcheck.run_ranks(lambda rank: hasattr(torch, "set_in_parent"), backend="spawn")
    assert run.results == [False, False], run.message
    run = shardcheck.run_ranks(lambda rank: os.kill(os.getpid(), signal.SIGSEGV), 1, "spawn")
    assert run.outcome == "died" and "SIGSEGV" in run.message and "<lambda>" in run.message


def test_fork_after_parent_used_thread_pool_passes():
    matrix = torch.randn(512, 512, requires_grad=True)
    (matrix @ matrix).exp().sum().backward()

    def run_matmul_backward(x):
        (matrix @ matrix).exp().sum().backward()
        return ring(x)

    assert shardcheck.check(run_matmul_backward, "seq_lens=2", {"timeout_seconds": 30}).ok


def test_interrupt_raises_keyboard_interrupt():
    parent_pid = os.getpid()

    def signal_parent(x):
        os.kill(parent_pid, signal.SIGUSR1)
        return x.q

    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        shardcheck.check(signal_parent, "seq_lens=1 mesh=1")
    signal.signal(signal.SIGUSR1, previous_handler)


def test_refused_report_is_not_ok():
    report = shardcheck.check(ulysses, {"seq_lens": [4], "mesh": 3, "heads": 4})
    assert report.verdict == "refused" and not report.ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cases": {"seq_lens": [3], "haeds": 2}}, "heads"),
        ({"cases": "qiuck"}, "quick"),
        ({"cases": [UNEVEN_CASE, {"seq_lens": [-1]}]}, "case 2: seq_lens"),
        ({"cases": []}, "must not be empty"),
        ({"cases": [3]}, "case must be a dict"),
        ({"cases": {"seq_lens": object()}}, "must be JSON-serializable"),
        ({"contract": {"bakward": True}}, "backward"),
        ({"backend": "thread"}, "threads"),
        ({"backend": "gloo"}, "torchrun"),
        ({"device": "tpu"}, "cpu or cuda"),
    ],
)
def test_invalid_argument_is_named_in_error(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        shardcheck.check(ring, **arguments)


def test_backend_variable_is_the_default_of_check(monkeypatch):
    monkeypatch.setenv("SHARDCHECK_BACKEND", "ucc")
    with pytest.raises(ValueError, match="'ucc'"):
        shardcheck.check(all_gather, "seq_lens=4")
    monkeypatch.setenv("SHARDCHECK_BACKEND", "threads")
    report = shardcheck.check(sees_padding, "seq_lens=3", shrink=False)
    assert "backend='threads'" in report.failures[0].repro
