"""Variants of a model for the few inputs that its general compilation cannot take.

Those are inputs whose contents decide the graph's structure, such as axes, and shapes that fail a guard.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oarlock.errors import GraphError, InputError, NeedsValues, OarlockError
from oarlock.ir import Array, Symbol
from oarlock.runtime import pipeline
from oarlock.runtime.bounded import Bounded
from oarlock.runtime.guards import GuardFailed
from oarlock.runtime.options import Options
from oarlock.runtime.sources import Lengths, Source
from oarlock.runtime.timing import Timing
from oarlock.runtime.variant import Variant

_MOST_VARIANTS = 8  # each has its own copy of the weights


class Specialiser:
    """Compiles variants as inputs call for them, and keeps the latest few."""

    def __init__(self, source: Source, options: Options, names: Sequence[str], valued: Sequence[str]) -> None:
        self._source = source
        self._options = options
        self._names = names
        self._valued = set(valued)  # the inputs whose contents the graph's structure depends on
        self._variants: Bounded[Any, Variant] = Bounded(_MOST_VARIANTS)

    def variant(self, arrays: Sequence[Array], lengths: Lengths) -> Variant:
        """The variant for the contents of these inputs, with `lengths` in place of symbols."""
        while True:
            values = {name: np.asarray(x) for name, x in zip(self._names, arrays) if name in self._valued}
            key = *lengths.items(), *((name, x.shape, x.tobytes()) for name, x in values.items())
            if variant := self._variants.get(key):
                return variant
            try:
                compiled = pipeline.build(self._source, self._options, values, lengths)
                return self._variants.remember(key, Variant(compiled, self._options))
            except NeedsValues as need:
                if values.keys() >= set(need.names):
                    raise
                self._valued.update(need.names)

    def retry(
        self, general: Variant, failure: OarlockError, arrays: Sequence[Array], timings: list[Timing] | None
    ) -> list[Array]:
        """Runs inputs that failed a guard of `general`, or says why nothing can."""
        shapes = [array.shape for array in arrays]
        refusal = general.refusal(shapes)
        for lengths in () if refusal else self._narrowings(general, shapes):
            if timings:
                timings.clear()
            try:
                return self.variant(arrays, lengths).run(arrays, timings)
            except GuardFailed as error:
                failure = error
            except GraphError as error:
                failure = error
                break
        cause = refusal or failure
        given = ", ".join(f"{name} {list(shape)}" for name, shape in zip(self._names, shapes))
        raise InputError(f"the model cannot take {given}: {cause.message}", cause.hint, cause.where) from None

    def _narrowings(self, general: Variant, shapes: Sequence[tuple[int, ...]]) -> Iterator[Lengths]:
        """Fixing only the lengths of 0 and 1 gives a variant that serves many shapes, so that goes first."""
        tried: Lengths = {}
        for most in (1, math.inf):
            lengths = {}
            for name, view, shape in zip(self._names, general.compiled.program.inputs, shapes):
                axes = tuple(
                    n if isinstance(s, Symbol) and n <= most else None for s, n in zip(view.shape, shape)
                )
                lengths |= {name: axes} if any(n is not None for n in axes) else {}
            if lengths != tried:
                yield (tried := lengths)
