"""Tests the command, the pytest and torchrun integrations, and the import."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from implementations import all_gather

import shardcheck
from shardcheck.__main__ import run_command

TEST_DIRECTORY = Path(__file__).parent
IMPLEMENTATIONS_PATH = str(TEST_DIRECTORY / "implementations.py")


def test_command_prints_one_json_object_and_its_repro_runs(python, capfd):
    target_name = IMPLEMENTATIONS_PATH + ":sees_padding"
    result = python("-m", "shardcheck", "run", target_name, "seq_lens=5", "--json")
    assert result.returncode == 1, result.stderr
    command, *arguments = shlex.split(json.loads(result.stdout)["failures"][0]["repro"])
    assert command == "shardcheck" and run_command(arguments) == 1
    assert "FAIL" in capfd.readouterr().out


def test_command_passes_python_and_builtin_targets(capfd):
    target_name = IMPLEMENTATIONS_PATH + ":all_gather"
    assert run_command(["run", target_name, "seq_lens=5", "--backend", "threads"]) == 0
    assert run_command(["run", "ulysses", "seq_lens=5"]) == 0
    assert capfd.readouterr().out.count("PASS") == 2


@pytest.mark.parametrize("name", [IMPLEMENTATIONS_PATH + ":caches_world_size", "ring"])
def test_command_with_spawn_backend_passes(name, capfd):
    assert run_command(["run", name, "seq_lens=5", "mesh=3", "--backend", "spawn"]) == 0
    assert "PASS" in capfd.readouterr().out


def run_suite(impl, request):
    """Runs `shardcheck.suite` on one case, as part of the current test."""
    test_function = shardcheck.suite(impl, "seq_lens=4")
    (group,) = test_function.pytestmark[0].args[1]
    test_function(request, group)


def test_backend_variable_selects_spawn(request, monkeypatch):
    def attend_if_spawned(x):
        assert not hasattr(torch, "set_in_parent")
        return all_gather(x)

    monkeypatch.setattr(torch, "set_in_parent", True, raising=False)
    monkeypatch.setenv("SHARDCHECK_BACKEND", "spawn")
    run_suite(attend_if_spawned, request)


@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_pytest_skip_in_rank_skips_test(backend, request, monkeypatch):
    def skip_test(x):
        pytest.skip("needs flash_attn")

    report = shardcheck.check(skip_test, "seq_lens=4", backend=backend)
    assert report.verdict == "skipped" and report.skipped == {"needs flash_attn": 1}
    monkeypatch.setenv("SHARDCHECK_BACKEND", backend)
    with pytest.raises(pytest.skip.Exception, match="needs flash_attn"):
        run_suite(skip_test, request)


def test_all_front_ends_list_the_same_backends(request, monkeypatch, capfd):
    expected = "must be one of threads, processes, mpi, nccl, spawn, gloo, got 'ucc'"
    with pytest.raises(ValueError, match=expected):
        shardcheck.check(all_gather, backend="ucc")
    with pytest.raises(ValueError, match=expected):
        shardcheck.run_ranks(print, backend="ucc")
    assert run_command(["run", "ring", "--backend", "ucc"]) == 2
    assert expected in capfd.readouterr().err
    monkeypatch.setenv("SHARDCHECK_BACKEND", "ucc")
    with pytest.raises(pytest.fail.Exception, match=expected):
        run_suite(all_gather, request)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (IMPLEMENTATIONS_PATH + ":all_gahter", "all_gather"),
        (IMPLEMENTATIONS_PATH, "name a function"),
        ("missing.py:f", "missing.py: no such file"),
        ("{broken}:f", "ZeroDivisionError"),
    ],
)
def test_command_rejects_invalid_target_name(name, message, capfd, tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    assert run_command(["run", name.format(broken=tmp_path / "broken.py")]) == 2
    assert message in capfd.readouterr().err


def test_suite_names_tests_by_case_and_fails_with_report(python, tmp_path):
    (tmp_path / "test_example.py").write_text(f"""
import sys, shardcheck
sys.path.append({str(TEST_DIRECTORY)!r})
from implementations import sees_padding
test_sweep = shardcheck.suite(sees_padding)
test_listed = shardcheck.suite(sees_padding, [{{"seq_lens": [4]}}])
""")
    test_names = ["test_sweep[mesh=1]", "test_sweep[mesh=2]", "test_listed"]
    node_ids = [f"{tmp_path}/test_example.py::{name}" for name in test_names]
    result = python("-m", "pytest", "-v", *node_ids)
    assert "1 failed, 2 passed" in result.stdout, result.stdout
    assert "test_listed[seq_lens=4-mesh=2" in result.stdout
    assert "FAIL  sees_padding: wrong" in result.stdout and "SHARDCHECK_CASE=" in result.stdout


def test_torchrun_with_gloo_on_three_ranks_passes(python):
    launcher = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=3"
    result = python("-m", *launcher.split(), "torchrun_worker.py", "gloo", "cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("checked") == 3


def test_other_pytorch_version_fails_import(python, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.1.0'")
    result = python("-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import shardcheck")
    assert "but 2.1.0 is installed" in result.stderr and "--no-build-isolation" in result.stderr
    assert f"torch=={torch.__version__.partition('+')[0]}" in result.stderr


@pytest.mark.skipif(not shutil.which("shardcheck"), reason="the command is not on PATH")
def test_compiled_command_delegates_python_files():
    command = ["shardcheck", "run", IMPLEMENTATIONS_PATH + ":nothing"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and "has no function 'nothing'" in result.stderr


def test_every_public_name_has_docstring():
    assert [name for name in shardcheck.__all__ if not getattr(shardcheck, name).__doc__] == []
