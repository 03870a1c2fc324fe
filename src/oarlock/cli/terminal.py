"""Printing. Names come from untrusted files, so neither markup nor control characters in them take effect."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

#: Each heading, and the side to which its cells keep.
Columns: TypeAlias = Mapping[str, Literal["left", "right"]]

_PIPED_WIDTH = 1000  # a table that goes to a file or a pager keeps each row on one line


def printable(text: str) -> str:
    """With escapes, also for what the output's encoding lacks: on Windows a pipe has a narrow one."""
    text = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "") -> None:
    print(printable(text))


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_json(report: Mapping[str, Any]) -> None:
    """Strict JSON, in which NaN and the infinities are strings."""
    print(json.dumps(json.loads(json.dumps(report), parse_constant=str), indent=2))


def print_table(columns: Columns, rows: Iterable[Sequence[object]]) -> None:
    headings = (Column(name, justify=side, overflow="fold") for name, side in columns.items())
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


class Status:
    """The line on a terminal that says what is taking time."""

    def __init__(self, display: Progress, doing: str) -> None:
        self._display = display
        self._task = display.add_task(doing, total=None)

    def count_kernels(self, done: int, total: int) -> None:
        self._count("Compiling kernel", done, total)

    def count_trials(self, done: int, total: int) -> None:
        self._count("Trial", done, total)

    def _count(self, what: str, done: int, total: int) -> None:
        self._display.update(self._task, description=f"{what} {done} of {total}", completed=done, total=total)


@contextmanager
def status(doing: str) -> Iterator[Status]:
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
        yield Status(display, doing)
