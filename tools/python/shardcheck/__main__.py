"""The `shardcheck` command, which under Python also accepts FILE.py:NAME as an implementation."""

import importlib.util
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from shardcheck import _core
from shardcheck._equivalence import Equivalence
from shardcheck._launch.config import Launcher, make_interpreter_command, parse_device
from shardcheck._launch.torchrun import TorchrunJob
from shardcheck._target import TargetSpec


class _LoadError(Exception):
    """The user's file cannot be imported, or lacks the requested name."""


def _import_file(path: Path) -> ModuleType:
    """Imports `path` under its stem and adds its directory to `sys.path`, for spawned ranks."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise _LoadError(f"{path}: no such file")
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    sys.modules.setdefault(path.stem, module)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != spec.origin:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        raise _LoadError(f"{path} could not be imported:\n{text}") from error
    return module


def _load_spec(name: str) -> TargetSpec:
    stem, _, attribute = name.rpartition(".py:")
    if not stem or not attribute:
        raise _LoadError(f"name a function in the file, as in {name.rstrip(':')}:my_attention")
    module = _import_file(Path(stem + ".py"))
    candidates = {
        key: value
        for key, value in vars(module).items()
        if callable(value) or isinstance(value, Equivalence)
    }
    if attribute not in candidates:
        public_names = [key for key in candidates if not key.startswith("_")]
        hint = _core.format_suggestion(attribute, public_names) if public_names else ""
        raise _LoadError(f"{stem}.py has no function '{attribute}'{hint}")
    return TargetSpec(candidates[attribute], label=name)


def _load_target(name: str) -> tuple[_core.CheckTarget, Callable[[bool], Launcher]] | str | None:
    if not name.endswith(".py") and ".py:" not in name:
        return None
    try:
        spec = _load_spec(name)
        return spec.build_target(), spec.make_launcher
    except (_LoadError, ValueError) as error:
        return str(error)


def _make_gloo_job_getter(device_type: str) -> Callable[[], TorchrunJob]:
    return lambda: TorchrunJob("gloo", parse_device(device_type))


def run_command(arguments: list[str]) -> int:
    """Runs `shardcheck ARGUMENTS` in this process, and returns its exit status."""
    statement = "from shardcheck import _core; _core.serve_builtin_target()"
    spawn_arguments = make_interpreter_command(statement)
    return _core.run_command(arguments, _load_target, _make_gloo_job_getter, spawn_arguments)


def main() -> int:
    if "--json" in sys.argv:
        sys.stdout = sys.stderr  # Keeps the user's output out of the JSON on stdout.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = run_command(sys.argv[1:])
    if "--json" in sys.argv:
        os.dup2(2, 1)  # Exit handlers and buffered writes must not append to the JSON.
    return status


if __name__ == "__main__":
    sys.exit(main())
