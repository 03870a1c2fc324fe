"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest

from oarlock.cli import main
from tests.environments import REPOSITORY

PAGES = {path.name: path for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]}
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ oarlock (.*)$", re.MULTILINE)


@pytest.mark.parametrize(
    "page", [name for name, path in PAGES.items() if BLOCK.search(path.read_text("utf-8"))]
)
def test_examples_run(page, tmp_path, monkeypatch):
    """Each `python` block, and each `$ oarlock` line of a `console` block, in order, beside `examples/`."""
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    text, names = PAGES[page].read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            lines_above = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(lines_above + block[2], PAGES[page], "exec"), names)
        for command in COMMAND.findall(block[2]):
            with pytest.raises(SystemExit, match="^0$"):
                main(shlex.split(command))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []
