"""Runs clang-tidy on each translation unit, unless it has passed with the same file contents."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@cache
def hash_file(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def list_project_dependencies(build_directory: Path) -> dict[Path, list[Path]]:
    """Maps each object file's relative path to the project files that it was compiled from."""
    listing = subprocess.check_output(["ninja", "-C", build_directory, "-t", "deps"], text=True)
    dependencies = {}
    for block in listing.strip().split("\n\n"):
        header, *lines = block.splitlines()
        paths = {os.path.normpath(os.path.join(build_directory, line.strip())) for line in lines}
        dependencies[Path(header.split(": #deps")[0])] = sorted(
            Path(path)
            for path in paths
            if path.startswith(f"{ROOT}/") and not path.startswith(f"{build_directory}/")
        )
    return dependencies


def compute_fingerprint(command: str, files: list[Path]) -> str:
    """Hashes all that decides clang-tidy's result. `command` names the pinned environment."""
    fingerprint = hashlib.sha256(command.replace(str(ROOT), "").encode())
    for path in [ROOT / ".clang-tidy", *files]:
        fingerprint.update(hash_file(path))
    return fingerprint.hexdigest()


def run_clang_tidy(clang_directory: Path, source: str, stamp: Path) -> bool:
    """Returns whether `source` has no findings, and creates `stamp` if so."""
    command = ["clang-tidy", "--quiet", "-p", str(clang_directory), source]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        stamp.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build_directory", type=Path, help="a finished build, for dependencies")
    parser.add_argument("clang_directory", type=Path, help="a Clang build's compile commands")
    parser.add_argument("stamp_directory", type=Path, help="where passes are recorded")
    arguments = parser.parse_args()
    clang_directory = arguments.clang_directory.resolve()
    arguments.stamp_directory.mkdir(parents=True, exist_ok=True)

    dependencies = list_project_dependencies(arguments.build_directory.resolve())
    stamps = {}
    for entry in json.loads((clang_directory / "compile_commands.json").read_text()):
        object_path = (clang_directory / entry["output"]).relative_to(clang_directory)
        # Precompiled headers and generated header checks have no source files of their own.
        if any(path.suffix == ".cpp" for path in dependencies.get(object_path, [])):
            fingerprint = compute_fingerprint(entry["command"], dependencies[object_path])
            stamps[entry["file"]] = arguments.stamp_directory / fingerprint

    pending = {source: stamp for source, stamp in stamps.items() if not stamp.exists()}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(
            pool.map(lambda item: run_clang_tidy(clang_directory, *item), pending.items())
        )
    print(
        f"clang-tidy: {len(stamps)} translation units, {len(stamps) - len(pending)} unchanged, "
        f"{results.count(False)} with findings"
    )
    return 0 if stamps and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
