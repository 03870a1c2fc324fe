"""The object that users hold: it checks inputs, and picks or compiles the variant that can run them."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from oarlock.errors import InputError
from oarlock.ir import Array
from oarlock.runtime.guards import GuardFailed
from oarlock.runtime.ports import Port
from oarlock.runtime.state import State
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

    def variant(self, arrays: Sequence[Array]) -> Variant:
        """The variant for the contents of these inputs."""

    def retry(
        self, variant: Variant, failure: GuardFailed, arrays: list[Array], timings: list[Timing] | None
    ) -> list[Array]:
        """Runs inputs that failed a guard of `variant`, or says why nothing can."""


class Model:
    """A compiled model. Any number of threads may run it at once; if it has state, they take turns."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    #: Constants that `run` also takes by name, in place of the file's values.
    overridable: tuple[Port, ...]
    metadata: dict[str, str]

    def __init__(self, variants: Variants) -> None:
        self._variants, self._general, self.metadata = variants, variants.general, variants.metadata
        edges, state = (variants.inputs, variants.outputs), variants.state
        self.inputs, self.outputs = (ports[: len(ports) - len(state)] for ports in edges)
        self.overridable = variants.overridable
        self._names = tuple(port.name for port in self.inputs)
        self._state = State(state) if state else None

    def run(self, feeds: Feeds) -> list[Array]:
        """The outputs, which belong to the caller, for inputs given by name or in order."""
        if self.overridable and (other := self._overriding(feeds)):
            return other.run(feeds)
        arrays = self._in_order(feeds)
        return self._state.advance(self._run, arrays) if self._state else self._run(arrays)

    def __call__(self, *arrays: Any) -> Any:
        """`run` with the inputs in order. A single output comes back bare."""
        outputs = self._state.advance(self._run, arrays) if self._state else self._run(arrays)
        return outputs[0] if len(outputs) == 1 else outputs

    def profile(self, feeds: Feeds, runs: int = 10) -> list[Timing]:
        """Each step's median time within whole runs, after one run to warm up. State stays as it is."""
        if other := self._overriding(feeds):
            return other.profile(feeds, runs)
        arrays, state = self._in_order(feeds), self._state.arrays if self._state else ()
        self._run(arrays, state)
        records: list[list[Timing]] = [[] for _ in range(runs)]
        for timings in records:
            self._run(arrays, state, timings)
        return [
            replace(step[0], seconds=statistics.median(timing.seconds for timing in step))
            for step in zip(*records, strict=True)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._variants,), self._state and self._state.arrays

    def __setstate__(self, arrays: Sequence[Array]) -> None:
        self._state = State(arrays)

    def __repr__(self) -> str:
        return f"<Model ({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})>"

    def _restarted(self) -> Model:
        """A model with the same code and weights, and with state of its own as it was at first."""
        return Model(self._variants) if self._state else self

    def _overriding(self, feeds: Feeds) -> Model | None:
        """The model that takes the constants among `feeds` as inputs, if there are any."""
        if not isinstance(feeds, Mapping) or tuple(feeds) == self._names:
            return None
        if not (names := tuple(port.name for port in self.overridable if port.name in feeds)):
            return None
        model = Model(self._variants.overriding(names))
        model._state = self._state
        return model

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

    def _run(
        self, given: Sequence[Any], state: Sequence[Array] = (), timings: list[Timing] | None = None
    ) -> list[Array]:
        if len(given) != len(self.inputs):
            raise self._misfed(f"{len(given)} inputs were given instead of {len(self.inputs)}")
        arrays = [*given, *state]
        for i, port in enumerate(self.inputs):
            if type(x := arrays[i]) is not np.ndarray or x.dtype is not port.dtype:
                arrays[i] = self._variants.accept(port, x)
        general = self._general or self._variants.variant(arrays)
        try:
            return general.run(arrays, timings)
        except GuardFailed as failure:
            return self._variants.retry(general, failure, arrays, timings)
