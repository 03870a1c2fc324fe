"""How a back end hands over a constant as soon as it is final, so that no two copies of all weights exist."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from oarlock.ir import Array

_store: ContextVar[Callable[[Array], Array]] = ContextVar(
    "what stores constants", default=lambda array: array
)


def stored(array: Array) -> Array:
    """An equal array, in the place where the program will keep it."""
    return _store.get()(array)


@contextmanager
def stored_by(store: Callable[[Array], Array]) -> Iterator[None]:
    token = _store.set(store)
    try:
        yield
    finally:
        _store.reset(token)
