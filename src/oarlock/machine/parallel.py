"""Spreads calls that release the GIL, such as NumPy's and hashlib's on large buffers, over the cores."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TypeVar

from oarlock.machine import limits

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8  # more would wait for memory


@cache
def _threads() -> int:
    """Reading the limits takes as long as a small call."""
    return min(limits.usable_cores(), _MOST_THREADS)


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The result for each item. A call that fails is made again in this thread, to raise its error here.

    `concurrent.futures` will not do: it refuses work once the main thread has ended.
    """
    if len(items) < 2:
        return list(map(function, items))
    results: dict[int, R] = {}
    pending = iter(range(len(items)))

    def work() -> None:
        with suppress(Exception):
            for i in pending:
                results[i] = function(items[i])

    helpers = []
    for _ in range(min(len(items), _threads()) - 1):
        with suppress(RuntimeError):  # the system has no more threads to give
            (helper := threading.Thread(target=work, daemon=True)).start()
            helpers.append(helper)
    try:
        work()
    finally:
        list(pending)  # after Ctrl-C the helpers take no more
        for helper in helpers:
            helper.join()
    return [results[i] if i in results else function(item) for i, item in enumerate(items)]
