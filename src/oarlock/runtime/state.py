"""The variables that a model carries from one run to the next."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.ir import Array


class Turns:
    """A lock for each process: a child of fork may inherit one that a thread of its parent holds."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


class State:
    """The arrays for a graph's last inputs. Only a run that succeeds replaces them."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = tuple(arrays)
        self._turns = Turns()

    def advance(self, run: Callable[..., list[Array]], given: Sequence[Any]) -> list[Array]:
        """The public outputs of one run. Threads take turns, since each run starts where the last ended."""
        count = len(self.arrays)
        with self._turns.lock():
            outputs = run(given, self.arrays)
            # On the host: an input on a GPU would tell the next run to leave its outputs there.
            self.arrays = tuple(map(np.asarray, outputs[-count:]))
        return outputs[:-count]
