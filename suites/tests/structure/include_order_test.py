"""A source directory includes only from itself and from the directories listed before it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
# Each library, and the directories of its src/, in dependency order. "." is src/ itself.
LIBRARIES = {
    "reference": "common tensor problem cpu/simd cpu attention error_bound layers",
    "distributed": """sharding os cuda engine process_group transport
        launch/common launch/thread launch/process launch/job launch""",
    "distributed/modules": "",
    "distributed/nccl_sim": ".",
    "fixtures": """common case serialization plan search/features search driver
        attention/inputs attention/execution attention/comparison attention/diagnosis
        attention/plots attention attention/offline equivalence layers reshape adapters""",
    "suites/strategies": ". layers",
    "suites/faults": ".",
    "suites/calibration": ".",
    "tools/cli": "html . subcommands",
    "tools/python": ".",
}
# Within a library, installed headers come first, and internal ones may use public ones.
ORDER = [
    Path(library, directory)
    for library, directories in LIBRARIES.items()
    for directory in ["", *(f"src/{name}" for name in directories.split())]
]


def get_layer(path):
    """Returns the entry of ORDER that the file at the relative `path` belongs to."""
    if "src" in path.parts:
        assert path.parent in ORDER, f"{path.parent} must be listed in LIBRARIES"
        return path.parent
    return next(parent for parent in path.parents if parent in ORDER)


def resolve_include(root, source, name):
    """Returns the project file that `source` includes as `name`, or None for a third-party one."""
    directories = [source.parent, *(parent / "src" for parent in source.parents)]
    directories += [Path(library, part) for part in ("include", "src") for library in LIBRARIES]
    candidates = ((root / directory / name).resolve() for directory in directories)
    return next((path.relative_to(root) for path in candidates if path.is_file()), None)


def is_allowed(source, header):
    if {source.parts[0], header.parts[0]} == {"reference", "distributed"}:
        return False  # Neither knows of the other.
    if not any(header.is_relative_to(library) for library in LIBRARIES):
        return False
    return ORDER.index(get_layer(header)) <= ORDER.index(get_layer(source))


def find_violations(root):
    sources = {
        path.relative_to(root)
        for library in LIBRARIES
        for path in (root / library).rglob("*")
        if path.suffix in {".h", ".cpp"}
    }
    assert sources
    return [
        f"{source} includes {header}"
        for source in sorted(sources)
        for name in re.findall(r'^#include [<"](.+)[>"]', (root / source).read_text(), re.M)
        if (header := resolve_include(root, source, name)) and not is_allowed(source, header)
    ]


def test_includes_follow_the_directory_order():
    assert find_violations(ROOT) == []


@pytest.mark.parametrize(
    ("source", "name", "header"),
    [
        ("fixtures/src/case/a.cpp", "driver/b.h", "fixtures/src/driver/b.h"),
        ("fixtures/src/case/a.cpp", "../plan/b.h", "fixtures/src/plan/b.h"),
        ("reference/src/cpu/a.cpp", "shardcheck/b.h", "fixtures/include/shardcheck/b.h"),
        ("distributed/src/os/a.cpp", "shardcheck/b.h", "reference/include/shardcheck/b.h"),
        ("fixtures/include/shardcheck/a.h", "common/b.h", "fixtures/src/common/b.h"),
    ],
)
def test_include_against_the_order_is_reported(tmp_path, source, name, header):
    for path, text in [(source, f'#include "{name}"\n'), (header, "")]:
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert find_violations(tmp_path.resolve()) == [f"{source} includes {header}"]
