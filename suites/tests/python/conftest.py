import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def python():
    """Returns a function that runs a new interpreter in this directory, on loopback only."""

    def run_python(*arguments, **environment):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=Path(__file__).parent,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | environment,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )

    return run_python
