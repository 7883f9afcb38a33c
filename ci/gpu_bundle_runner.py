"""Runs the GPU tests of this bundle in parallel, each under a timeout, and keeps their logs."""

import argparse
import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
# What GoogleTest and pytest print when every selected test was skipped.
ALL_SKIPPED = re.compile(r"^\[  PASSED  \] 0 tests|^\d+ skipped[ ,]", re.MULTILINE)


def configure_environment() -> None:
    """Makes child processes load the bundle's libraries, and LibTorch from this Python's wheel."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit(f"{sys.executable} must have PyTorch installed")
    torch_directory = Path(spec.origin).parent
    search_paths = {
        "LD_LIBRARY_PATH": [
            BUNDLE / "lib",
            torch_directory / "lib",
            *torch_directory.parent.glob("nvidia/*/lib"),
        ],
        "PYTHONPATH": [BUNDLE / "python"],
        "PATH": [BUNDLE / "bin"],
    }
    for name, paths in search_paths.items():
        os.environ[name] = os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="2", PYTHONUNBUFFERED="1"
    )


def list_commands() -> dict[str, list[str]]:
    """Returns the command of each test, by name."""
    commands = {}
    suite = ""
    for line in subprocess.check_output(["gpu_test", "--gtest_list_tests"], text=True).splitlines():
        if not line.startswith(" "):
            suite = line.split()[0]
            continue
        name = suite + line.split()[0]
        commands[name] = ["gpu_test", f"--gtest_filter={name}"]
        if "Nccl" in name:
            commands[name][:0] = [*TORCHRUN, "--nproc-per-node=4", "--no-python"]

    commands["cuda_ring"] = ["ring_cuda_test"]
    commands["cuda_ring.compute_sanitizer"] = [
        *("env", "SHARDCHECK_BACKEND=threads", "SHARDCHECK_RANKS=3"),
        *("compute-sanitizer", "--error-exitcode=1", "ring_cuda_test"),
    ]

    files = sorted(map(str, Path("suites/tests/python").glob("test_gpu*.py")))
    listing = subprocess.check_output([*PYTEST, "--collect-only", *files], text=True)
    # The variants of a parametrized test share a process if they differ only after the first "-".
    groups: dict[str, list[str]] = {}
    for test_id in re.findall(r"^\S+::.+$", listing, re.MULTILINE):
        groups.setdefault(test_id.partition("::")[2].split("-")[0], []).append(test_id)
    for name, test_ids in groups.items():
        commands[re.sub(r"\W+", ".", name).strip(".")] = [*PYTEST, "-s", "-rs", *test_ids]
    return commands


def run_test(name: str, command: list[str], log_directory: Path, deadline: float) -> str:
    """Runs `command` until `deadline`, prints its status and returns it."""
    log_path = log_directory / f"{name.replace('/', '.')}.log"
    start = time.monotonic()
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            status = "FAIL" if process.wait(deadline - start) else "PASS"
        except subprocess.TimeoutExpired:
            status = "TIMEOUT"
            process.terminate()  # torchrun stops its workers, which have sessions of their own.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if status == "PASS" and ALL_SKIPPED.search(log_path.read_text(errors="replace")):
        status = "SKIP"
    print(f"{status:8}{time.monotonic() - start:5.0f} s  {name}", flush=True)
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log_directory", type=Path)
    parser.add_argument("--filter", default="", help="regular expression for the test names")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each test")
    parser.add_argument("--total-timeout", type=float, default=460, help="seconds for all tests")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    final_deadline = time.monotonic() + arguments.total_timeout
    log_directory = arguments.log_directory.resolve()
    log_directory.mkdir(parents=True, exist_ok=True)
    os.chdir(BUNDLE)
    configure_environment()

    has_gpu = shutil.which("nvidia-smi") is not None
    if has_gpu:
        subprocess.run(["nvidia-smi", "--list-gpus"], check=False)
        os.environ["SHARDCHECK_REQUIRE"] = "cuda"
    commands = {n: c for n, c in list_commands().items() if re.search(arguments.filter, n)}

    def run_named_test(name: str) -> str:
        if "compute-sanitizer" in commands[name] and not has_gpu:
            print(f"{'SKIP':17}{name}", flush=True)
            return "SKIP"
        deadline = min(time.monotonic() + arguments.timeout, final_deadline)
        return run_test(name, commands[name], log_directory, deadline)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        status_counts = Counter(pool.map(run_named_test, commands))
    print(", ".join(f"{count} {status}" for status, count in sorted(status_counts.items())))
    return 0 if commands and status_counts.keys() <= {"PASS", "SKIP"} else 1


if __name__ == "__main__":
    sys.exit(main())
