import json
import os
import pty
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest


def test_quick_sweep_passes_and_prints_one_json_object(shardcheck):
    result = shardcheck("run ulysses --json")
    report = json.loads(result.stdout)
    assert (report["verdict"], report["failures"], result.stderr) == ("pass", [], "")
    assert report["runs"] > report["cases"] > 200


@pytest.mark.parametrize(
    ("fault", "verdict"), [("assumes-divisible", "crashed"), ("unmasked-padding", "wrong")]
)
def test_fault_is_detected_reproduced_and_saved(shardcheck, fault, verdict):
    report = json.loads(shardcheck(f"run fault/{fault} --json --save bug.json", 1).stdout)
    (failure,) = report["failures"]
    assert report["verdict"] == failure["verdict"] == verdict
    repro_result = shardcheck(failure["repro"].removeprefix("shardcheck"), 1)
    assert failure["message"].splitlines()[0] in " ".join(repro_result.stdout.split())
    assert "Reproduced" in shardcheck("repro bug.json").stdout
    shardcheck(f"run fault/{fault} seq_lens=12 mesh=4")


def test_repro_command_under_torchrun_starts_with_launcher(shardcheck, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", "4")
    result = shardcheck("run fault/unmasked-padding seq_lens=3 mesh=2 --json", 1)
    repro = json.loads(result.stdout)["failures"][0]["repro"]
    assert repro.startswith("torchrun --nproc-per-node=4 --no-python shardcheck run ")


def test_case_list_file_with_override_runs_every_case(shardcheck):
    text = '\ufeff// two cases\r\n[{"seq_lens": [3]},\r\n {"SEQ_LENS": [5], "dtype": "Half"}]\r\n'
    Path("été 1.json").write_bytes(text.encode())
    assert json.loads(shardcheck("run RING 'été 1.json' mesh=3 --json").stdout)["cases"] == 2


def test_plan_prints_tokens_and_work_per_rank(shardcheck):
    plan = shardcheck("plan seq_lens=4 partition=zigzag mask.causal=true --json").stdout
    ranks = json.loads(plan)["ranks"]
    assert [(r["q_index"], r["work_share"]) for r in ranks] == [([0, 3], 0.5), ([1, 2], 0.5)]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("run ulyses", "did you mean 'ulysses'?"),
        ("rnu ring", "did you mean 'run'?"),
        ("run ring seq_lens=4 dtype=fp8", "dtype must be one of bf16, fp16, fp32, fp64, got 'fp8'"),
        ("run ring seq_lens=4 --backend ucc", "'ucc'"),
        ("run ring seq_lens=4 --backend gloo", "torchrun"),
        ("run ring none.json", "none.json: No such file"),
        ("run ring seq_lens=4 --html none/report.html", "none/report.html: cannot be written"),
        ("run ./libmine.so:other", "has nothing named 'other'; it exports my_ring"),
        ("run ./none.so:f", "none.so: cannot open"),
        ("plan seq_lens=1e15", "seq_lens must be in"),
        ("repro nothing", "unknown report 'nothing'"),
    ],
)
def test_invalid_input_prints_one_line_error(capture_error_message, command_line, message):
    assert message in capture_error_message(command_line)


def test_output_path_equal_to_input_is_rejected(capture_error_message):
    Path("c.json").write_text('{"seq_lens": [4]}')
    assert "is also an input" in capture_error_message("run ring c.json --html ./c.json")
    assert Path("c.json").read_text() == '{"seq_lens": [4]}'


def test_plugin_uses_its_exported_contract(shardcheck):
    report = json.loads(shardcheck("run ./libmine.so:my_ring seq_lens=8 --json").stdout)
    assert report["verdict"] == "pass"
    assert "zigzag partition" not in report["not_tried"]


@pytest.mark.parametrize("name", ["ring", "./libmine.so:my_ring"])
def test_spawn_backend_reports_same_as_fork(shardcheck, name):
    command_line = f"run {name} seq_lens=8 mesh=2 mask.causal=true backward=true --json --backend"
    spawned, forked = (
        json.loads(shardcheck(f"{command_line} {backend}").stdout)
        for backend in ("spawn", "processes")
    )
    assert spawned == forked
    assert spawned["passed"] == 1


def test_spawn_backend_detects_fault_and_is_in_repro_command(shardcheck):
    command_line = "run fault/unmasked-padding seq_lens=3 mesh=2 --no-shrink --backend spawn --json"
    (failure,) = json.loads(shardcheck(command_line, 1).stdout)["failures"]
    assert (failure["verdict"], failure["cause"]) == ("wrong", "zero-padding")
    assert failure["repro"].endswith(" --backend spawn")


def test_backend_variable_is_the_default_of_the_option(shardcheck, monkeypatch):
    monkeypatch.setenv("SHARDCHECK_BACKEND", "spawn")
    command_line = "run fault/unmasked-padding seq_lens=3 --no-shrink --json"
    for option, expected in [("", "spawn"), ("--backend threads", "threads")]:
        (failure,) = json.loads(shardcheck(f"{command_line} {option}", 1).stdout)["failures"]
        assert failure["repro"].endswith(f" --backend {expected}")


def test_repro_on_spawn_backend_runs_fault_and_fix(shardcheck):
    case = {"seq_lens": [3], "mesh": 2}
    report = {"implementation": "fault/unmasked-padding", "fixed_by": "ring", "expected": "wrong"}
    Path("bug.json").write_text(json.dumps(report | {"format_version": 1, "case": case}))
    assert json.loads(shardcheck("repro bug.json --backend spawn --json").stdout)["reproduced"]


def test_saved_report_with_sorted_keys_keeps_axis_order(shardcheck):
    case = "seq_lens=8 mesh.ulysses=2 mesh.ring=2"
    shardcheck(f"run fault/no-exchange {case} --no-shrink --save bug.json", 1)
    path = Path("bug.json")
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert "mesh.ulysses=2 mesh.ring=2" in shardcheck("repro bug.json").stdout


@pytest.mark.parametrize(
    ("fault", "key"), [("unmasked-padding", "cause"), ("assumes-divisible", "error")]
)
def test_repro_with_same_verdict_and_other_cause_fails(shardcheck, fault, key):
    shardcheck(f"run fault/{fault} seq_lens=3 mesh=2 --no-shrink --save bug.json", 1)
    report = json.loads(Path("bug.json").read_text())
    assert report[key]
    Path("bug.json").write_text(json.dumps(report | {key: "other"}))
    assert "Not reproduced" in shardcheck("repro bug.json", 1).stdout


def test_repro_does_not_run_builtin_with_name_of_test_function(capture_error_message):
    report = {"implementation": "ring", "test": "Mine.Sweep", "case": {"seq_lens": [4]}}
    Path("bug.json").write_text(json.dumps(report | {"format_version": 1, "expected": "pass"}))
    assert "SHARDCHECK_REPORT=bug.json" in capture_error_message("repro bug.json")


def test_repro_of_test_that_checks_nothing_has_no_result(shardcheck):
    report = {"implementation": "ring", "test": "Mine.Sweep", "program": shutil.which("true")}
    Path("bug.json").write_text(json.dumps(report | {"case": {"seq_lens": [4]}}))
    assert "did not check 'ring'" in shardcheck("repro bug.json", 2).stderr


@pytest.mark.parametrize(
    ("version", "directory", "expected_status"), [(2, "..", 0), (2, ".", 2), (1, ".", 0)]
)
def test_repro_resolves_plugin_against_report_directory(
    shardcheck, version, directory, expected_status
):
    report = {"format_version": version, "implementation": f"{directory}/libmine.so:my_ring"}
    Path("reports").mkdir()
    Path("reports/bug.json").write_text(json.dumps(report | {"case": {"seq_lens": [8]}}))
    shardcheck("repro reports/bug.json", expected_status)


@pytest.mark.parametrize(
    "arguments",
    ["run ring seq_lens=4 --json >/dev/full", "list >/dev/full", "--help >/dev/full", "list >&-"],
)
def test_unwritable_stdout_is_error(shardcheck, arguments):
    result = subprocess.run(f"shardcheck {arguments}", shell=True, capture_output=True, text=True)
    assert result.returncode == 2
    assert "stdout: cannot be written" in result.stderr


def test_list_groups_names_by_category(shardcheck):
    listing = json.loads(shardcheck("list --json").stdout)
    assert list(listing) == ["implementations", "faults", "layers", "reports"]
    correct_names = {entry["name"] for entry in listing["implementations"] + listing["layers"]}
    assert {fault["fixed_by"] for fault in listing["faults"]} <= correct_names


def test_color_is_used_only_on_terminal(shardcheck, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b" not in shardcheck("run ring seq_lens=4").stdout
    pty_reader, pty_writer = pty.openpty()
    subprocess.run(["shardcheck", "run", "ring", "seq_lens=4"], stdout=pty_writer, check=True)
    assert b"\x1b[" in os.read(pty_reader, 4096)


class HtmlReport(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_html_report_plots_wrong_result_and_escapes_text(shardcheck):
    name = '<script>alert("&amp;")</script>'
    case = {"streams": [{"name": name, "length": 5}]}
    Path("c.json").write_text(json.dumps([case, {"seq_lens": [4]}]))
    shardcheck("run fault/unmasked-padding c.json --no-shrink --html report.html", 1)
    html = HtmlReport("report.html")
    assert name in html.text
    for title in ["by length and world size", "Partition of", "Errors in out", "Observed"]:
        assert title in html.text
    assert "script" not in html.tags
    assert not html.attributes & {"src", "href"}


def test_html_report_plots_deadlock(shardcheck):
    shardcheck("run fault/all-send-first seq_lens=6 mesh=3 --html report.html", 1)
    assert "Wait-for graph" in HtmlReport("report.html").text


def test_case_file_with_sweep_is_not_treated_as_overrides(capture_error_message):
    Path("case.json").write_text('{"heads": 2}')
    assert "seq_lens" in capture_error_message("run ring case.json --sweep quick")
