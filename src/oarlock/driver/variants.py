"""Variants of a model for the few inputs that its general compilation cannot take.

Those are inputs whose contents decide the graph's structure, such as axes, and shapes that fail a guard.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from oarlock.driver import pipeline
from oarlock.driver.assembling import Progress
from oarlock.driver.bounded import Bounded
from oarlock.driver.once import once
from oarlock.driver.options import Options
from oarlock.driver.sources import Source
from oarlock.driver.targets import TARGETS
from oarlock.errors import GraphError, InputError, NeedsValues
from oarlock.frontends import Lengths
from oarlock.ir import Array
from oarlock.ir.graph import RANK_OF, with_own_ranks
from oarlock.program import Compiled
from oarlock.runtime.guards import GuardFailed
from oarlock.runtime.ports import Port
from oarlock.runtime.timing import Timing
from oarlock.runtime.variant import Variant

Axis: TypeAlias = tuple[str, int]  # of an input, by name

_MOST_VARIANTS = 8  # each has its own copy of the weights
_MOST_REFUSALS = 256

_log = logging.getLogger("oarlock")


class Refused(InputError):
    """An op objects to the contents or the lengths that a variant was to be compiled for."""


class _WithOwnRanks:
    """A variant that finds the ranks of some outputs as it runs, and delivers them with those ranks."""

    def __init__(self, variant: Variant) -> None:
        self._variant, self.compiled = variant, variant.compiled

    def run(self, arrays: list[Array], timings: list[Timing] | None) -> list[Array]:
        return with_own_ranks(self.compiled.output_names, self._variant.run(arrays, timings))


class Variants:
    """Compiles a model for all inputs at once, and then the variants that inputs call for."""

    def __init__(self, source: Source, options: Options, progress: Progress | None = None) -> None:
        self.source = source
        self._options, self._target = options, TARGETS[options.target]
        self.general: Variant | None = None
        #: The inputs whose contents the graph's structure depends on, each with the op that needs them.
        self._valued: dict[str, str] = {}
        edges: Iterable[Iterable[tuple[str, Any]]]
        try:
            compiled = pipeline.build(source, options, {}, {}, progress)
        except NeedsValues as need:
            self._valued = dict.fromkeys(need.names, need.where)
            self.metadata, self.state = dict(need.metadata), need.state
            edges = need.inputs.items(), need.outputs.items()
        else:
            self.general, self.metadata, self.state = (
                self._prepare(compiled),
                compiled.metadata,
                compiled.state,
            )
            program = compiled.program
            edges = zip(compiled.input_names, program.inputs), zip(compiled.output_names, program.outputs)
        self.inputs, self.outputs = (
            tuple(Port.of(name, x.shape, x.dtype) for name, x in edge if not name.startswith(RANK_OF))
            for edge in edges
        )
        self._names = [port.name for port in self.inputs]
        if not self.general or any(region.guards for region in self.general.compiled.program.regions()):
            source.keep()
        self._variants: Bounded[Any, Variant] = Bounded(_MOST_VARIANTS)
        self._refusals: Bounded[Any, tuple[str, str, str]] = Bounded(_MOST_REFUSALS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variants, (self.source, self._options)

    def accept(self, port: Port, given: Any) -> Any:
        return self._target.accept(port, given)

    def _prepare(self, compiled: Compiled) -> Variant:
        variant = self._target.prepare(compiled, self._options.threads)
        has_ranks = any(name.startswith(RANK_OF) for name in compiled.output_names)
        return _WithOwnRanks(variant) if has_ranks else variant

    def variant(self, arrays: Sequence[Array], lengths: Lengths | None = None, cause: str = "") -> Variant:
        """The variant for the contents of these inputs, with `lengths` in place of symbols for `cause`."""
        lengths = lengths or {}
        while True:
            values = {name: np.asarray(x) for name, x in zip(self._names, arrays) if name in self._valued}
            key = *lengths.items(), *((name, x.shape, x.tobytes()) for name, x in values.items())
            try:
                return self._variants.get(key) or once(
                    (self, key), partial(self._make, key, values, lengths, cause)
                )
            except NeedsValues as need:
                if values.keys() >= set(need.names):
                    raise
                self._valued.update(dict.fromkeys(need.names, need.where))

    def _make(self, key: Any, values: Mapping[str, Array], lengths: Lengths, cause: str) -> Variant:
        if variant := self._variants.get(key):  # another thread has just finished it
            return variant
        if not (refusal := self._refusals.get(key)):
            try:
                compiled = pipeline.build(self.source, self._options, values, lengths)
                causes = [f"{self._valued[name]} needs {name} = {x.tolist()}" for name, x in values.items()]
                causes += [f"{cause} for the lengths {dict(lengths)}"] * bool(lengths)
                _log.warning("a run had to wait for a variant of the model: %s", "; ".join(causes))
                return self._variants.remember(key, self._prepare(compiled))
            except GraphError as error:
                refusal = self._refusals.remember(key, (error.message, error.hint, error.where))
        raise Refused(*refusal)

    def retry(
        self, variant: Variant, failure: GuardFailed, arrays: list[Array], timings: list[Timing] | None
    ) -> list[Array]:
        """Runs inputs that failed a guard of `variant`, or says why nothing can."""
        shapes = {name: array.shape for name, array in zip(self._names, arrays)}
        cause: InputError = failure  # later ones are copies, or their tracebacks would hold this frame
        fixed: set[Axis] = set()
        axes = _axes_to_fix(variant, failure, shapes)
        while not axes <= fixed:
            fixed |= axes
            lengths = {
                name: tuple(n if (name, axis) in fixed else None for axis, n in enumerate(shape))
                for name, shape in shapes.items()
            }
            if timings:
                timings.clear()
            try:
                variant = self.variant(arrays, lengths, f"{failure.where}: {failure.message}")
                return variant.run(arrays, timings)
            except GuardFailed as error:
                cause, axes = error.copy(), _axes_to_fix(variant, error, shapes)
            except Refused as error:  # once more with no symbols, for a message with numbers
                cause = error.copy()
                axes = {(name, axis) for name in shapes for axis in range(len(shapes[name]))}
        given = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        message = f"the model cannot take {given}: {cause.message}"
        raise InputError(message, cause.hint, cause.where) from None


def _axes_to_fix(variant: Variant, failure: GuardFailed, shapes: Mapping[str, tuple[int, ...]]) -> set[Axis]:
    """The axes that are to blame. Fixing just those of length 1 gives a variant that serves many shapes."""
    suspects = {
        (name, axis)
        for name, view in zip(shapes, variant.compiled.program.inputs)
        for axis, size in enumerate(view.shape)
        if size in failure.symbols
    }
    return {(name, axis) for name, axis in suspects if shapes[name][axis] == 1} or suspects
