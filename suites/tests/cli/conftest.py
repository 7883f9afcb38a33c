import os
import shlex
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def repository_root():
    return Path(__file__).resolve().parents[3]


@pytest.fixture
def shardcheck(tmp_path, monkeypatch):
    """Returns a function that runs the command. The working directory is new and non-ASCII."""
    build_directory = Path(os.environ["SHARDCHECK_BUILD"])
    directory = tmp_path / "mes données"
    directory.mkdir()
    (directory / "libmine.so").symlink_to(build_directory / "lib/libmine.so")
    monkeypatch.chdir(directory)
    monkeypatch.setenv("PATH", f"{build_directory / 'bin'}:{os.environ['PATH']}")

    def run_command(command_line, expected_status=0):
        command = ["shardcheck", *shlex.split(command_line)]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == expected_status, result.stdout + result.stderr
        return result

    return run_command


@pytest.fixture
def capture_error_message(shardcheck):
    """Returns a function that runs an invalid command line and returns its one-line error."""

    def run_command(command_line):
        result = shardcheck(command_line, 2)
        assert result.stdout == ""
        (message,) = result.stderr.splitlines()
        return message

    return run_command
