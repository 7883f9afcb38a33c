"""Measures compared runs per second for each shardcheck interface and each baseline."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import baselines
from baselines import HEAD_DIM, HEADS

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/python/sharded_attention.py"
# The sequence lengths, then the passes over them per timing for the baselines and for shardcheck.
SIZES = {"small": (range(17, 65), 3, 6), "large": (range(1021, 1025), 1, 1)}


class Timing(NamedTuple):
    seconds: float
    run_count: int
    case_count: int


def time_subprocess(*command: object) -> tuple[float, str]:
    start = time.perf_counter()
    output = subprocess.check_output([str(argument) for argument in command], text=True)
    return time.perf_counter() - start, output


def time_cpp(strategy: str, cases_path: Path, backend: str) -> Timing:
    _, output = time_subprocess("checks_benchmark", "check", strategy, cases_path, backend)
    result = json.loads(output)
    return Timing(result["seconds"], result["report"]["runs"], result["report"]["cases"])


def time_cli(strategy: str, cases_path: Path) -> Timing:
    seconds, output = time_subprocess("shardcheck", "run", strategy, cases_path, "--json")
    return Timing(seconds, json.loads(output)["runs"], json.loads(output)["cases"])


def time_python(strategy: str, cases_path: Path, backend: str) -> Timing:
    # Imported here, because the baselines' worker processes also import this module.
    import sharded_attention

    import shardcheck

    function = getattr(sharded_attention, strategy)
    shardcheck.check(function, "seq_lens=1 mesh=1", backend=backend)  # Triggers lazy imports.
    start = time.perf_counter()
    report = shardcheck.check(function, cases_path, backend=backend)
    assert report.ok, report
    return Timing(time.perf_counter() - start, report.runs, report.cases)


def compare_interfaces(strategy: str, world_size: int, options: Any, cases_path: Path) -> None:
    lengths, baseline_pass_count, pass_count = SIZES[options.mode]
    case = {"mesh": world_size, "heads": HEADS, "head_dim": HEAD_DIM, "dtype": "fp32"}
    cases = [{"seq_lens": [n], "seed": seed, **case} for seed in range(pass_count) for n in lengths]
    cases_path.write_text(json.dumps(cases))
    baseline_lengths = [*lengths] * baseline_pass_count

    def time_baseline(run: Callable[..., float]) -> Timing:
        run_count = len(baseline_lengths)
        return Timing(run(world_size, strategy, baseline_lengths), run_count, run_count)

    timers: dict[str, Callable[[], Timing]] = {
        "Gloo, warm": lambda: time_baseline(baselines.time_on_gloo),
        "threaded group, warm": lambda: time_baseline(baselines.time_on_threads),
        "C++, threads": lambda: time_cpp(strategy, cases_path, "threads"),
        "C++, processes": lambda: time_cpp(strategy, cases_path, "processes"),
        "command, start-up included": lambda: time_cli(strategy, cases_path),
        "Python, processes": lambda: time_python(strategy, cases_path, "processes"),
        "Python, threads": lambda: time_python(strategy, cases_path, "threads"),
    }
    # The measurements alternate, so that noise affects them equally.
    rounds = [[timer() for timer in timers.values()] for _ in range(options.rounds)]
    medians = [statistics.median_low(samples) for samples in zip(*rounds, strict=True)]
    best_baseline_rate = max(timing.run_count / timing.seconds for timing in medians[:2])
    for name, (seconds, run_count, case_count) in zip(timers, medians, strict=True):
        rate = run_count / seconds
        columns = f"{rate:.0f} | {case_count / seconds:.0f} | {rate / best_baseline_rate:.1f}x"
        print(f"| {strategy} | {world_size} | {name} | {columns} |", flush=True)


def print_throughput(options: Any) -> None:
    lengths = SIZES[options.mode][0]
    print(f"\n{lengths[0]} to {lengths[-1]} tokens, {HEADS} heads, head_dim {HEAD_DIM}, fp32\n")
    print("| Strategy | Ranks | Interface | Runs/s | Cases/s | Speedup over best baseline |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for strategy in options.strategies:
            for world_size in options.ranks:
                compare_interfaces(strategy, world_size, options, Path(directory, "cases.json"))


def print_cold_start_times(options: Any) -> None:
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=4"
    commands = {
        "torchrun, one run on 4 ranks": [sys.executable, *torchrun.split(), baselines.__file__],
        "the quick sweep of `ulysses`": ["shardcheck", "run", "ulysses"],
        "the quick sweep of the Python Ulysses": ["shardcheck", "run", f"{EXAMPLE}:ulysses"],
    }
    samples = [
        [time_subprocess(*command)[0] for command in commands.values()]
        for _ in range(options.rounds)
    ]
    print("\n| From a cold start | Seconds |\n|---|---|")
    for name, seconds in zip(commands, zip(*samples, strict=True), strict=True):
        print(f"| {name} | {statistics.median(seconds):.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=[*SIZES, "cold"])
    parser.add_argument("--rounds", type=int, default=3, help="repetitions for the median")
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8], choices=[1, 2, 4, 8])
    names = [*baselines.STRATEGIES]
    parser.add_argument("--strategies", nargs="+", default=names, choices=names)
    arguments = parser.parse_args()
    (print_cold_start_times if arguments.mode == "cold" else print_throughput)(arguments)
