"""Tests the files that the command and tests save, and the commands that replay them."""

import json
import os
from pathlib import Path

import pytest
from implementations import all_gather, sees_padding

import shardcheck
from shardcheck.__main__ import run_command

NO_EXCHANGE_SOURCE = """
import os, shardcheck

def ring(x):
    os.write(1, b"from a rank")
    return x.v

test_ring = shardcheck.suite(ring, "seq_lens=2 heads=1")
"""


def test_load_report_equals_check_result(tmp_path):
    report = shardcheck.check(sees_padding, "seq_lens=3", shrink=False)
    path = tmp_path / "report.json"
    path.write_text(report.json)
    assert shardcheck.load_report(path) == report
    assert str(shardcheck.load_report(str(path))) == str(report)
    path.write_text("{}")
    with pytest.raises(ValueError, match=r"report\.json: verdict must be set"):
        shardcheck.load_report(path)


def test_rank_output_does_not_corrupt_json(tmp_path, capfd):
    (tmp_path / "printing.py").write_text(NO_EXCHANGE_SOURCE)
    name = f"{tmp_path}/printing.py:ring"
    assert run_command(["run", name, "seq_lens=2", "--no-shrink", "--json"]) == 1
    os.write(1, b"\n")
    output = capfd.readouterr()
    assert json.loads(output.out)["verdict"] == "wrong" and "from a rank" in output.err
    assert output.out.endswith("}\n\n")  # Descriptor 1 is restored.


def test_repro_from_other_directory_runs_saved_file(tmp_path, monkeypatch):
    (tmp_path / "reports").mkdir()
    (tmp_path / "mine.py").write_text(NO_EXCHANGE_SOURCE)
    monkeypatch.chdir(tmp_path)
    assert run_command(["run", "mine.py:ring", "seq_lens=2", "--save", "reports/bug.json"]) == 1
    assert json.loads(Path("reports/bug.json").read_text())["implementation"] == "../mine.py:ring"
    monkeypatch.chdir(tmp_path.parent)
    assert run_command(["repro", f"{tmp_path.name}/reports/bug.json"]) == 0


def test_repro_runs_test_function_with_builtin_name(tmp_path, monkeypatch, capfd):
    path = tmp_path / "test_named_ring.py"
    path.write_text(NO_EXCHANGE_SOURCE)
    monkeypatch.setenv("SHARDCHECK_SAVE", str(tmp_path / "reports"))
    assert pytest.main(["-q", "-p", "no:cacheprovider", str(path)]) == pytest.ExitCode.TESTS_FAILED
    (report_path,) = (tmp_path / "reports").iterdir()
    assert json.loads(report_path.read_text())["program"] == "../test_named_ring.py"
    capfd.readouterr()
    assert run_command(["repro", str(report_path), "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["verdict"] == "wrong"


@pytest.mark.parametrize("axes", [["ulysses", "ring"], ["ring", "ulysses"]])
def test_failing_case_with_sorted_keys_keeps_axis_order(axes):
    def raise_axis_names(x):
        raise RuntimeError(list(x.case["mesh"]))

    case = {"seq_lens": [4], "mesh": dict.fromkeys(axes, 1)}
    (failure,) = shardcheck.check(raise_axis_names, case, shrink=False).failures
    assert list(failure.case["mesh"]) == axes
    assert ("mesh_order" in failure.case) == (axes != sorted(axes))
    sorted_case = json.loads(json.dumps(failure.case, sort_keys=True))
    assert str(axes) in str(shardcheck.check(raise_axis_names, sorted_case, shrink=False))


def test_string_path_is_loaded_as_case_file(tmp_path):
    (tmp_path / "case.json").write_text('{"seq_lens": [3]}')
    assert shardcheck.check(all_gather, str(tmp_path / "case.json")).passed == 1
    with pytest.raises(ValueError, match=r"missing\.json: No such file"):
        shardcheck.check(all_gather, "missing.json")
