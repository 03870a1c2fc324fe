"""A dictionary that cannot grow without limit."""

from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Bounded(dict[K, V]):
    """Forgets its oldest entry when it is full. Look-ups are a plain dict's, and threads need no lock."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def remember(self, key: K, value: V) -> V:
        for oldest in list(self)[: max(0, len(self) + 1 - self._capacity)]:
            with suppress(KeyError):
                del self[oldest]
        self[key] = value
        return value
