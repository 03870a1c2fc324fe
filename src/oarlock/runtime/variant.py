"""One compilation of a model, for all shapes or for some, on its device."""

from __future__ import annotations

from typing import Protocol

from oarlock.ir import Array
from oarlock.program import Compiled
from oarlock.runtime.timing import Timing


class Variant(Protocol):
    compiled: Compiled

    def run(self, arrays: list[Array], timings: list[Timing] | None) -> list[Array]:
        """The outputs, which are the caller's to keep. Any number of threads may call it at once."""
