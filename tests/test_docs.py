"""The Python examples in the README and the docs run, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(text):
    """A page's examples, each on the line that it has in the page, so that tracebacks agree."""
    script = ""
    for block in BLOCK.finditer(text):
        if not block[1]:
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def test_examples_keep_their_lines_and_marked_ones_are_left_out():
    page = "# A\n```python\na = 1\n```\n<!-- not run -->\n```python\nb\n```\n```python\nc\n```\n"
    assert script_of(page) == "\n\na = 1\n\n\n\n\n\n\nc\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if script_of(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path):
    # A process for each page, because examples register ops and patterns for good.
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(script_of(page.read_text()))
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_files_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
