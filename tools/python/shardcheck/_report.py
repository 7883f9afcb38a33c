"""The result types of a check."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

from shardcheck import _core
from shardcheck._serialization import parse_json


@dataclass(frozen=True)
class Failure:
    """One root cause, with the smallest failing case that was found for it."""

    case: dict[str, Any]
    verdict: str
    cause: str
    """The kind of cause, such as "sees-padding", if one was confirmed."""
    message: str
    """The cause in a sentence, then the evidence or the traceback."""
    pattern: str
    """The conditions that all failing cases share, if any."""
    shards: list[str]
    """The tokens that each rank owns."""
    repro: str
    count: int
    """The number of the check's cases that have this failure."""
    smallest: bool
    """Whether the case was shrunk to a local minimum."""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of a check. `str(report)` is its text, and `bool(report)` is `ok`."""

    name: str
    verdict: str
    """The worst of: crashed, deadlock, misuse, timeout, wrong, pass, refused, skipped."""
    cases: int
    runs: int
    """The number of runs on the mesh; each case runs on several inputs."""
    passed: int
    refused: int
    failures: list[Failure]
    skipped: dict[str, int]
    """The number of skipped cases for each reason."""
    not_tried: list[str]
    """Features that no case used."""
    notes: list[str]
    json: str = field(compare=False)
    """The report as `shardcheck run --json` prints it."""
    text: str = field(compare=False)

    @property
    def ok(self) -> bool:
        """Whether the check was complete and no case failed."""
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.text


def parse_report(report_json: str, text: str) -> Report:
    def select_fields(cls: type, values: dict[str, Any]) -> dict[str, Any]:
        return {member.name: values[member.name] for member in fields(cls)}

    report = parse_json(report_json)
    failures = [Failure(**select_fields(Failure, failure)) for failure in report["failures"]]
    return Report(
        **select_fields(Report, report | {"failures": failures, "json": report_json, "text": text})
    )


def load_report(path: str | os.PathLike[str]) -> Report:
    """Reads a report that `shardcheck run`, `repro` or `compare` printed with `--json`.

    Args:
        path: The JSON file, from this release or an earlier one.

    Raises:
        ValueError: If the file cannot be read, or is not a report.
    """
    return parse_report(*_core.load_report(os.fspath(path)))
