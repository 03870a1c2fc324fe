"""What calling a model and calling a stream have in common: inputs are checked, and a variant runs them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from oarlock.errors import InputError
from oarlock.ir import Array
from oarlock.runtime.guards import GuardFailed
from oarlock.runtime.ports import Port
from oarlock.runtime.timing import Timing
from oarlock.runtime.variant import Variant

Feeds: TypeAlias = Mapping[str, Any] | Sequence[Any]


class Variants(Protocol):
    """The compilations of one model. The last inputs and outputs are those of its `state`."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    overridable: tuple[Port, ...]
    metadata: dict[str, str]
    state: tuple[Array, ...]
    #: The variant for all inputs, unless their contents decide the graph's structure.
    general: Variant | None

    def accept(self, port: Port, given: Any) -> Any:
        """`given` as an array that the variants take."""

    def overriding(self, names: tuple[str, ...]) -> Variants:
        """Those of the model in which these of its `overridable` constants are inputs."""

    def keeping(self, kept: tuple[tuple[str, str], ...], switch: str | None) -> Variants:
        """Those for a stream with these (input, output) as its state, in which the input `switch` is true."""

    def variant(self, arrays: Sequence[Array]) -> Variant:
        """The variant for the contents of these inputs."""

    def retry(
        self, variant: Variant, failure: GuardFailed, arrays: list[Array], timings: list[Timing] | None
    ) -> list[Array]:
        """Runs inputs that failed a guard of `variant`, or says why nothing can."""


class Callee:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def __init__(self, variants: Variants, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._variants, self.inputs, self.outputs = variants, tuple(inputs), tuple(outputs)
        self._names = tuple(port.name for port in inputs)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, ports)) for ports in (self.inputs, self.outputs))
        return f"<{type(self).__name__} ({inputs}) -> ({outputs})>"

    def _in_order(self, feeds: Feeds) -> Sequence[Any]:
        if type(feeds) is dict and tuple(feeds) == self._names:  # the usual call, and the quickest
            return tuple(feeds.values())
        if isinstance(feeds, list | tuple):
            return feeds
        if not isinstance(feeds, Mapping):
            hint = "call the model itself to pass arrays in order"
            raise InputError(f"run takes a dict of inputs by name, not a {type(feeds).__name__}", hint)
        names = self._names
        feeds = {**{port.name: None for port in self.inputs if port.form.is_optional}, **feeds}
        if feeds.keys() == set(names):
            return [feeds[name] for name in names]
        problems = [f"there is no input {name!r}" for name in feeds if name not in names]
        problems += [f"input {name!r} is missing" for name in names if name not in feeds]
        raise self._misfed("; ".join(problems))

    def _misfed(self, problem: str) -> InputError:
        return InputError(problem, hint=f"the model takes {', '.join(map(str, self.inputs)) or 'no inputs'}")

    def _accepted(self, given: Sequence[Any]) -> list[Any]:
        if len(given) != len(self.inputs):
            raise self._misfed(f"{len(given)} inputs were given instead of {len(self.inputs)}")
        arrays = [*given]
        for i, port in enumerate(self.inputs):
            if type(x := arrays[i]) is not np.ndarray or x.dtype is not port.dtype:
                arrays[i] = self._variants.accept(port, x)
        return arrays


def execute(variants: Variants, arrays: list[Array], timings: list[Timing] | None) -> list[Array]:
    variant = variants.general or variants.variant(arrays)
    try:
        return variant.run(arrays, timings)
    except GuardFailed as failure:
        return variants.retry(variant, failure, arrays, timings)


def median_timings(run: Callable[[list[Timing]], object], runs: int) -> list[Timing]:
    """Each step's median time within whole runs, after one run to warm up."""
    run([])
    records: list[list[Timing]] = [[] for _ in range(runs)]
    for timings in records:
        run(timings)
    return [
        replace(step[0], seconds=statistics.median(timing.seconds for timing in step))
        for step in zip(*records, strict=True)
    ]
