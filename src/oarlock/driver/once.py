"""Work that several threads need at the same time, done by one while the others wait."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from oarlock.errors import GraphError, OarlockError, Unsupported

T = TypeVar("T")


class _Attempt:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.results: list[Any] = []
        self.refusal: OarlockError | None = None


_attempts: dict[Hashable, _Attempt] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_attempts.clear)  # their threads are gone


def once(key: Hashable, make: Callable[[], T]) -> T:
    """What `make` returns, here or in the thread that is already at it. Nothing is kept for later callers.

    An error that is about the model reaches all who wait. After any other, such as Ctrl-C, the next tries.
    """
    attempt = _attempts.setdefault(key, _Attempt())
    with attempt.lock:
        if attempt.refusal:
            raise attempt.refusal.copy()
        try:
            if not attempt.results:
                attempt.results.append(make())
        except (GraphError, Unsupported) as error:
            attempt.refusal = error.copy()
            raise
        finally:
            if _attempts.get(key) is attempt:
                del _attempts[key]
    result: T = attempt.results[0]
    return result
