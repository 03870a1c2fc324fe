"""The variables that a model carries from one run to the next."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.ir import Array


class State:
    """The arrays for a graph's last inputs. Only a run that succeeds replaces them."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = tuple(arrays)
        # One for each process: a child of fork may inherit a lock that a thread of its parent holds.
        self._locks: dict[int, threading.Lock] = {}

    def advance(self, run: Callable[..., list[Array]], given: Sequence[Any]) -> list[Array]:
        """The public outputs of one run. Threads take turns, since each run starts where the last ended."""
        count = len(self.arrays)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            outputs = run(given, self.arrays)
            # On the host: an input on a GPU would tell the next run to leave its outputs there.
            self.arrays = tuple(map(np.asarray, outputs[-count:]))
        return outputs[:-count]
