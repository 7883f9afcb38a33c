"""Tests how ctest classifies a GoogleTest program from its summary."""

import re
import subprocess

import pytest

SKIPS = "[  SKIPPED ] 1 test, listed below:\n[  SKIPPED ] Flash.Forward\n"
FAILURES = "[  FAILED  ] 1 test, listed below:\n[  FAILED  ] A.B\n\n 1 FAILED TEST\n"


def colorize(summary):
    """Adds the escape codes that GoogleTest prints with GTEST_COLOR=1."""
    return re.sub(r"\[.{10}\] ", "\x1b[0;32m\\g<0>\x1b[m", summary)


@pytest.mark.parametrize(
    ("summary", "expected_status"),
    [
        ("[  PASSED  ] 0 tests.\n" + SKIPS, "Skipped"),
        ("[  PASSED  ] 0 tests.\n" + SKIPS + "\n  YOU HAVE 1 DISABLED TEST\n\n", "Skipped"),
        ("[  PASSED  ] 0 tests.\n" + SKIPS + FAILURES, "Failed"),
        ("[  PASSED  ] 10 tests.\n" + SKIPS, "Passed"),
        ("[==========] Running 0 tests from 0 test suites.\n[  PASSED  ] 0 tests.\n", "Failed"),
        (colorize("[  PASSED  ] 0 tests.\n" + SKIPS), "Skipped"),
        (colorize("[  PASSED  ] 0 tests.\n" + SKIPS + FAILURES), "Failed"),
        (colorize("[  PASSED  ] 10 tests.\n" + SKIPS), "Passed"),
        ("[==========] 0 tests from 0 test suites ran.\n[  PASSED  ] 0 tests.\n", "Failed"),
        ("[  PASSED  ] 0 tests.\n[  SKIPPED ] 1 test.\n", "Failed"),
    ],
)
def test_program_is_skipped_only_if_every_test_is_skipped(
    repository_root, tmp_path, monkeypatch, summary, expected_status
):
    monkeypatch.setenv("GTEST_BRIEF", "1")
    (tmp_path / "summary").write_text(summary)
    (tmp_path / "CMakeLists.txt").write_text(f"""
cmake_minimum_required(VERSION 4.4)
project(user NONE)
enable_testing()
include([[{repository_root}/tools/cmake/ShardcheckMeshTests.cmake]])
add_test(NAME user_test COMMAND sh -c
         "cat summary; ! printenv GTEST_BRIEF && ! grep -q FAILED summary")
shardcheck_require_results(user_test)
""")
    subprocess.run(["cmake", "-GNinja", "."], cwd=tmp_path, check=True)
    output = subprocess.run(["ctest"], cwd=tmp_path, capture_output=True, text=True).stdout
    (line,) = (line for line in output.splitlines() if line.startswith("1/1"))
    assert expected_status in line
