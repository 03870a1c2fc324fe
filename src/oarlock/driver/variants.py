"""Variants of a model for the few inputs that its general compilation cannot take.

Those are inputs whose contents decide the graph's structure, such as axes, shapes that fail a guard, and
ranks that the file leaves open.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from oarlock.driver import pipeline
from oarlock.driver.assembling import Progress
from oarlock.driver.bounded import Bounded
from oarlock.driver.once import once
from oarlock.driver.options import Options
from oarlock.driver.sources import Source
from oarlock.driver.targets import target_named
from oarlock.errors import GraphError, InputError, NeedsValues
from oarlock.frontends import OPEN, Lengths
from oarlock.ir import Array, TensorType
from oarlock.ir.signature import (
    Declared,
    Signature,
    as_delivered,
    as_tensors,
    describes_another,
    in_words,
    ranks_given,
)
from oarlock.program import Compiled
from oarlock.runtime.caches import InPlace
from oarlock.runtime.fitting import nearest_fit
from oarlock.runtime.guards import GuardFailed
from oarlock.runtime.ports import Port
from oarlock.runtime.timing import Timing
from oarlock.runtime.variant import Variant

Axis: TypeAlias = tuple[str, int]  # of an input, by name

_MOST_VARIANTS = 8  # each has its own copy of the weights
_MOST_REFUSALS = 256
_WAITED = "a run had to wait for a variant of the model"

_log = logging.getLogger("oarlock")


class Refused(InputError):
    """An op objects to the contents or the lengths that a variant was to be compiled for."""


class _Translating:
    """A variant whose graph has other inputs or outputs than its caller sees."""

    def __init__(self, variant: Variant, names: Sequence[str]) -> None:
        self._variant, self._names, self.compiled = variant, names, variant.compiled

    def run(self, arrays: list[Array], timings: list[Timing] | None) -> list[Array]:
        tensors = as_tensors(self.compiled.signature, dict(zip(self._names, arrays)))
        return as_delivered(self.compiled.output_names, self._variant.run([*tensors.values()], timings))


def _ports(edge: Iterable[tuple[str, Declared]]) -> tuple[Port, ...]:
    return tuple(Port.of(name, x.type.shape, x.type.dtype, x.form) for name, x in edge)


class Variants:
    """Compiles a model for all inputs at once, and then the variants that inputs call for.

    The constants that are `overridden`, each with its axes, count as inputs. The inputs that are
    `fixed` always have those contents.
    """

    def __init__(
        self,
        source: Source,
        options: Options,
        progress: Progress | None = None,
        overridden: Lengths | None = None,
        fixed: Mapping[str, Array] | None = None,
    ) -> None:
        self.source, self._overridden, self._fixed = source, overridden or {}, fixed or {}
        self._options, self._target = options, target_named(options.target)
        self._target.require_device()
        #: The inputs whose contents the graph's structure depends on, each with the op that needs them.
        self._valued: dict[str, str] = {}
        self._variants: Bounded[Any, Variant] = Bounded(_MOST_VARIANTS)
        self._refusals: Bounded[Any, tuple[str, str, str]] = Bounded(_MOST_REFUSALS)
        self._relatives: Bounded[Any, Variants] = Bounded(_MOST_VARIANTS)
        self.general: Variant | None = None
        try:
            compiled = pipeline.build(source, options, self._fixed, self._overridden, progress)
        except NeedsValues as need:
            self._valued = dict.fromkeys(need.names, need.where)
            self.metadata, self.state = dict(need.metadata), need.state
            self._declare(need.inputs.items(), need.outputs.items(), need.signature or Signature())
        else:
            self.metadata, self.state, program = compiled.metadata, compiled.state, compiled.program
            edges = zip(compiled.input_names, program.inputs), zip(compiled.output_names, program.outputs)
            self._declare(*edges, compiled.signature or Signature())
            variant = self._variants.remember((), self._prepare(compiled))
            self.general = None if self._signature.inputs else variant
        general = self.general
        if not general or self.overridable or any(part.guards for part in general.compiled.program.regions()):
            source.keep()

    def _declare(
        self, inputs: Iterable[tuple[str, Any]], outputs: Iterable[tuple[str, Any]], signature: Signature
    ) -> None:
        def plain(x: Any) -> Declared:
            return Declared(TensorType(x.dtype, x.shape))

        self._signature = signature
        self.inputs = _ports(signature.inputs.items() or ((name, plain(x)) for name, x in inputs))
        self._names = [port.name for port in self.inputs]
        self.overridable = _ports(signature.overridable.items())
        self.outputs = _ports(
            (name, signature.outputs.get(name) or plain(y))
            for name, y in outputs
            if not describes_another(name)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Variants, (self.source, self._options, None, self._overridden, self._fixed)

    def accept(self, port: Port, given: Any) -> Any:
        if given is None and port.form.is_optional:
            return None
        if not port.form.is_sequence:
            return self._target.accept(port, given)
        return [port.accept(item) for item in given] if isinstance(given, list | tuple) else given

    def overriding(self, names: tuple[str, ...]) -> Variants:
        def make() -> Variants:
            axes = {port.name: (None,) * len(port.shape) for port in self.overridable if port.name in names}
            variants = Variants(self.source, self._options, None, axes)
            _log.warning("%s: the constants %s are overridden", _WAITED, ", ".join(names))
            return variants

        return self._relative(("overriding", names), make)

    def opening(self, axes: tuple[Axis, ...]) -> Variants:
        """Those of a Paddle model in which these axes are free, whatever its file declares."""

        def make() -> Variants:
            lengths = {
                x.name: tuple(OPEN if (x.name, axis) in axes else None for axis in range(len(x.shape)))
                for x in self.inputs
            }
            variants = Variants(self.source, self._options, None, lengths)
            _log.warning("%s: the file fixes the axes %s at other lengths", _WAITED, list(axes))
            return variants

        return self._relative(("opening", axes), make)

    def keeping(self, kept: tuple[tuple[str, str], ...], switch: str | None) -> Variants:
        def make() -> Variants:
            options, fixed = replace(self._options, kept=kept), {switch: np.array([True])} if switch else {}
            return Variants(self.source, options, None, self._overridden, fixed)

        return self._relative(("keeping", kept), make)

    def _relative(self, key: Any, make: Callable[[], Variants]) -> Variants:
        """The variants of the same source with other inputs, which are made once."""

        def remembered() -> Variants:  # another thread may have just finished them
            return self._relatives.get(key) or self._relatives.remember(key, make())

        return self._relatives.get(key) or once((self, key), remembered)

    def _prepare(self, compiled: Compiled) -> Variant:
        def prepare(compiled: Compiled) -> Variant:
            return self._target.prepare(compiled, self._options.threads)

        variant = InPlace(compiled, prepare) if self._options.kept else prepare(compiled)
        is_plain = not self._signature.inputs and not any(map(describes_another, compiled.output_names))
        return variant if is_plain else _Translating(variant, self._names)

    def _values(self, arrays: Sequence[Any]) -> dict[str, Array]:
        """What the graph's structure depends on."""
        feeds = dict(zip(self._names, arrays))
        contents = {
            name: np.asarray(x) for name, x in feeds.items() if name in self._valued and x is not None
        }
        return ranks_given(self._signature, feeds) | contents

    def variant(self, arrays: Sequence[Array], lengths: Lengths | None = None, cause: str = "") -> Variant:
        """The variant for the contents of these inputs, with `lengths` in place of symbols for `cause`."""
        lengths = lengths or {}
        while True:
            values = self._values(arrays)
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
                compiled = pipeline.build(
                    self.source,
                    self._options,
                    {**self._fixed, **values},
                    _overlaid(self._overridden, lengths),
                )
                causes = [
                    f"{self._valued[name]} needs {name} = {x.tolist()}"
                    if name in self._names
                    else in_words(name, x)
                    for name, x in values.items()
                ]
                causes += [f"{cause} for the lengths {dict(lengths)}"] * bool(lengths)
                _log.warning("%s: %s", _WAITED, "; ".join(causes))
                return self._variants.remember(key, self._prepare(compiled))
            except GraphError as error:
                refusal = self._refusals.remember(key, (error.message, error.hint, error.where))
        raise Refused(*refusal)

    def retry(
        self, variant: Variant, failure: GuardFailed, arrays: list[Array], timings: list[Timing] | None
    ) -> list[Array]:
        """Runs inputs that failed a guard of `variant`, or says why nothing can."""
        tensors = as_tensors(self._signature, dict(zip(self._names, arrays)))
        shapes = {name: array.shape for name, array in tensors.items()}
        cause: InputError = failure  # later ones are copies, or their tracebacks would hold this frame
        compiled, fixed = variant.compiled, set[Axis]()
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
        raise InputError(
            message, cause.hint or str(nearest_fit(compiled, shapes) or ""), cause.where
        ) from None


def _overlaid(under: Lengths, over: Lengths) -> Lengths:
    shared = under.keys() & over.keys()
    both = {name: tuple(a if b is None else b for a, b in zip(under[name], over[name])) for name in shared}
    return {**under, **over, **both}


def _axes_to_fix(variant: Variant, failure: GuardFailed, shapes: Mapping[str, tuple[int, ...]]) -> set[Axis]:
    """The axes that are to blame. Fixing just those of length 1 gives a variant that serves many shapes."""
    suspects = {
        (name, axis)
        for name, view in zip(shapes, variant.compiled.program.inputs)
        for axis, size in enumerate(view.shape)
        if size in failure.symbols
    }
    return {(name, axis) for name, axis in suspects if shapes[name][axis] == 1} or suspects
