"""Measures the time and memory of `shardcheck run` as a workload grows tenfold."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Case = dict[str, Any]


class Workload(NamedTuple):
    name: str
    strategy: str
    base_size: int
    make_cases: Callable[[int], list[Case]]
    backend: str = "threads"


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    run_count: int


def make_cases(count: int, seq_lens: list[int], **case: Any) -> list[Case]:
    return [
        {"seq_lens": seq_lens, "mesh": 4, "backward": True, "seed": i} | case for i in range(count)
    ]


WINDOW = {"causal": True, "window": [127, 0]}
CAUSAL = {"causal": True}
WORKLOADS = [
    Workload("Cases", "ulysses", 300, lambda n: make_cases(n, [37])),
    Workload("Tokens, causal", "ring", 1000, lambda n: make_cases(2, [n], mask=CAUSAL)),
    Workload("Tokens, in a window", "ring", 3000, lambda n: make_cases(2, [n], mask=WINDOW)),
    Workload("Documents", "ulysses", 100, lambda n: make_cases(2, [23] * n, layout="thd")),
    Workload("Ranks", "ulysses", 8, lambda n: make_cases(10, [163], heads=80, mesh=n)),
    Workload("Ranks", "ring", 8, lambda n: make_cases(4, [163], mesh=n)),
    Workload("Process ranks", "ring", 8, lambda n: make_cases(4, [163], mesh=n), "processes"),
]


def measure_command(workload: Workload, cases: list[Case]) -> Measurement:
    """Returns the fastest of three runs. Memory is the peak RSS of the largest process."""
    measurements = []
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(cases, file)
        file.flush()
        command = ["shardcheck", "run", workload.strategy, file.name, "--json"]
        command += ["--backend", workload.backend]
        for _ in range(3):
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                assert process.stdout is not None
                report = json.load(process.stdout)
                usage = os.wait4(process.pid, 0)[2]
            assert report["verdict"] == "pass", report
            seconds = time.perf_counter() - start
            measurements.append(Measurement(seconds, usage.ru_maxrss / 1e3, report["runs"]))
    return min(measurements)


if __name__ == "__main__":
    print("\nTime and memory in excess of a one-token case\n")
    print("| Scaled dimension | Strategy | Sizes | Runs | Seconds | MB |\n" + "|---" * 6 + "|")
    for workload in WORKLOADS:
        overhead = measure_command(workload, make_cases(1, [1]))
        sizes = workload.base_size, 10 * workload.base_size
        small, large = (measure_command(workload, workload.make_cases(size)) for size in sizes)
        megabytes = [x.megabytes - overhead.megabytes for x in (small, large)]
        cells = [
            f"{sizes[0]:,} and {sizes[1]:,}",
            f"{small.run_count:,} and {large.run_count:,}",
            f"{small.seconds - overhead.seconds:.2f} and {large.seconds - overhead.seconds:.2f}",
            f"{megabytes[0]:.0f} and {megabytes[1]:.0f}",
        ]
        print(f"| {workload.name} | `{workload.strategy}` | {' | '.join(cells)} |", flush=True)
