"""docs/operators.md must be what the registries say. Run as a script, this module writes it."""

from itertools import groupby
from pathlib import Path

from oarlock.frontends import onnx, paddle
from oarlock.frontends.paddle.program import PIR_PREFIX

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
INTRODUCTION = """# Operators

The ops that Oarlock reads. A model that needs others gets one error that lists them all. An op may still
refuse a particular attribute or dtype: [paddle.md](paddle.md) and [onnx.md](onnx.md) give those limits.

`python -m tests.paddle_frontend.test_operator_table` writes this page from the front ends' registries.
"""


def section(title, names):
    initials = groupby(sorted(names, key=str.lower), key=lambda name: name[0].upper())
    rows = [f"| {initial} | {', '.join(f'`{name}`' for name in group)} |" for initial, group in initials]
    return "\n".join([f"\n## {title}\n", f"| | {len(names)} ops |", "|---|---|", *rows, ""])


def page():
    legacy = [name for name in paddle.supported_ops() if "." not in name]
    pir = [name.removeprefix(PIR_PREFIX) for name in paddle.supported_ops() if "." in name]
    sections = {"Paddle, `.pdmodel`": legacy, "Paddle, `.json`": pir, "ONNX": onnx.supported_ops()}
    return INTRODUCTION + "".join(section(title, names) for title, names in sections.items())


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), f"run `python -m {__name__}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
