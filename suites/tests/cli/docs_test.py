"""Checks the manual: code blocks quote tested files, and console sessions replay."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.M | re.S)


def strip_whitespace(text):
    return "".join(text.split())


@for_each_page
def test_code_block_is_excerpt_of_tested_file(page):
    sources = [
        strip_whitespace(path.read_text())
        for directory in ["examples", "suites"]
        for path in (ROOT / directory).rglob("*")
        if path.suffix in {".cpp", ".cu", ".h", ".py", ".txt"}
    ]
    for block in find_code_blocks(page, "cpp|python|cmake"):
        assert any(strip_whitespace(block) in source for source in sources), block


@for_each_page
def test_console_session_matches_command_output(page, shardcheck):
    def normalize_output(text):
        return strip_whitespace(re.sub(r"[\d.]+", "", text))

    shutil.copytree(ROOT / "examples", "examples")
    for block in find_code_blocks(page, "console"):
        for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, *expected_lines = step.splitlines()
            result = subprocess.run(command, shell=True, capture_output=True, text=True)
            output = result.stdout + result.stderr
            assert expected_lines or result.returncode == 0, output
            for line in expected_lines:
                assert normalize_output(line) in normalize_output(output), output


@for_each_page
def test_relative_link_targets_exist(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_every_key_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    fields = (ROOT / "fixtures/src/serialization/fields.h").read_text()
    for key in re.findall(r"FIELD\((\w+)\)[,)]", fields):
        assert re.search(rf"`([\w.]+\.)?{key}`", manual), key
