"""Sets up and tears down the Python state of a rank around each run. Called from src/launch.cpp."""

import contextlib
import faulthandler
import gc
import os
import sys
import traceback
from pathlib import Path
from types import TracebackType
from typing import TextIO

from shardcheck import _core
from shardcheck._launch import c10d_patches

_PACKAGE_DIRECTORY = f"{Path(__file__).parent.parent}{os.sep}"


def add_warning(text: str) -> None:
    """Adds `text` to the report's warnings. Does nothing outside a rank."""
    if state := c10d_patches.get_current_state():
        _core.add_warning(state.rank, text)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # None, or closed.
            stream.flush()


class RankRuntime:
    """Thread ranks share one instance, and each process rank has a copy.

    A rank that fails writes its traceback to the file `traceback_directory / str(rank)`.
    """

    def __init__(self, traceback_directory: Path, is_threaded: bool) -> None:
        self._traceback_directory = traceback_directory
        self._is_threaded = is_threaded
        self._is_rank_process = False
        self._fault_log: TextIO | None = None
        self._states: dict[tuple[str, int], c10d_patches.ProcessGroupState] = {}

    def initialize_rank_process(self) -> None:
        """Called once in each forked or spawned rank."""
        self._is_rank_process = True
        gc.freeze()  # A collection would copy every page that is shared with the parent.
        faulthandler.disable()

    def begin_run(self, rank: _core.Rank) -> None:
        key = (rank.group.group_name, rank.global_rank)
        state = self._states.get(key)
        if state is None or state.fields["default_pg"] is None:  # After destroy_process_group.
            c10d_patches.install_patches()
            state = self._states[key] = c10d_patches.ProcessGroupState(rank, self._is_threaded)
        if self._is_rank_process and state is not c10d_patches.get_current_state():
            self._set_rank_environment(rank, state.first_rank + rank.group.size())
        c10d_patches.set_current_state(state, for_all_threads=self._is_rank_process)

    def end_run(self) -> None:
        if self._is_rank_process:
            flush_output()
        else:
            c10d_patches.clear_current_state()

    def get_skip_reason(self, error: BaseException) -> str | None:
        """Returns the reason if `error` is from `pytest.skip` or is a `unittest.SkipTest`."""
        skip_types = [sys.modules["pytest"].skip.Exception] if "pytest" in sys.modules else []
        skip_types += [sys.modules["unittest"].SkipTest] if "unittest" in sys.modules else []
        if not isinstance(error, tuple(skip_types)):
            return None
        return str(error).encode(errors="replace").decode() or "a rank skipped the test"

    def format_error(self, error: BaseException, frames: TracebackType | None) -> str:
        """Returns a one-line summary of `error`, then its traceback from the user's first frame."""
        while frames and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
            frames = frames.tb_next
        first_line = str(error).strip().partition("\n")[0]
        text = f"{type(error).__name__}: {first_line}".removesuffix(": ") + "\n"
        if frames or "\n" in str(error):
            text += "".join(traceback.format_exception(type(error), error, frames))
        if state := c10d_patches.get_current_state():
            # If another rank caused the failure, this traceback shows where this one was blocked.
            path = self._traceback_directory / str(state.rank.group.rank())
            path.write_text("".join(traceback.format_tb(frames)), errors="replace")
            if state.first_rank > 0:
                text += (
                    f"The mesh is a subgroup that starts at rank {state.first_rank} of its job, "
                    "and the default group cannot communicate.\n"
                )
        return text.rstrip().encode(errors="replace").decode()

    def _set_rank_environment(self, rank: _core.Rank, world_size: int) -> None:
        os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank.global_rank)
        os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(world_size)
        if rank.device.index is not None:
            os.environ["LOCAL_RANK"] = str(rank.device.index)
        if self._fault_log is None:
            self._fault_log = (self._traceback_directory / str(rank.group.rank())).open("a")
            faulthandler.enable(self._fault_log, all_threads=False)
