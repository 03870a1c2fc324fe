"""The object that users hold: it checks inputs, and picks or compiles the variant that can run them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from oarlock.driver import pipeline
from oarlock.driver.options import Options
from oarlock.driver.sources import Source
from oarlock.driver.variants import Specialiser
from oarlock.errors import InputError, NeedsValues
from oarlock.ir import Array
from oarlock.runtime.guards import GuardFailed
from oarlock.runtime.linking import Progress
from oarlock.runtime.ports import Port
from oarlock.runtime.state import State
from oarlock.runtime.timing import Timing
from oarlock.runtime.variant import Variant

Feeds: TypeAlias = Mapping[str, Any] | Sequence[Any]


def _acceptor(target: str) -> Callable[[Port, Any], Any]:
    """Only a model on a GPU takes arrays that are there."""
    if target == "cuda":
        from oarlock.runtime.cuda.arrays import accept

        return accept
    return Port.accept


class Model:
    """A compiled model. Any number of threads may run it at once; if it has state, they take turns."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    metadata: dict[str, str]

    def __init__(self, source: Source, options: Options, progress: Progress | None = None) -> None:
        self._source = source
        self._options = options
        self._accept = _acceptor(options.target)
        self._general: Variant | None = None
        valued: tuple[str, ...] = ()
        edges: Iterable[Iterable[tuple[str, Any]]]
        try:
            compiled = pipeline.build(source, options, {}, {}, progress)
        except NeedsValues as need:
            valued, self.metadata, state = need.names, dict(need.metadata), need.state
            edges = need.inputs.items(), need.outputs.items()
        else:
            self._general, self.metadata = Variant(compiled, options), compiled.metadata
            program, state = compiled.program, compiled.state
            edges = zip(compiled.input_names, program.inputs), zip(compiled.output_names, program.outputs)
        inputs, outputs = (tuple(Port.of(name, x.shape, x.dtype) for name, x in edge) for edge in edges)
        self.inputs, self.outputs = (ports[: len(ports) - len(state)] for ports in (inputs, outputs))
        self._names = tuple(port.name for port in self.inputs)
        self._initial_state = state
        self._state = State(state) if state else None
        if not self._general or self._general.has_guards:
            source.keep()
        self._specialiser = Specialiser(source, options, [port.name for port in inputs], valued)

    def run(self, feeds: Feeds) -> list[Array]:
        """The outputs, which belong to the caller, for inputs given by name or in order."""
        arrays = self._in_order(feeds)
        return self._state.advance(self._run, arrays) if self._state else self._run(arrays)

    def __call__(self, *arrays: Any) -> Any:
        """`run` with the inputs in order. A single output comes back bare."""
        outputs = self._state.advance(self._run, arrays) if self._state else self._run(arrays)
        return outputs[0] if len(outputs) == 1 else outputs

    def profile(self, feeds: Feeds, runs: int = 10) -> list[Timing]:
        """Each step's median time within whole runs, after one run to warm up. State stays as it is."""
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
        return Model, (self._source, self._options), self._state and self._state.arrays

    def __setstate__(self, arrays: Sequence[Array]) -> None:
        self._state = State(arrays)

    def __repr__(self) -> str:
        return f"<Model ({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})>"

    def _restarted(self) -> Model:
        """A model with the same code and weights, and with state of its own as it was at first."""
        if not self._state:
            return self
        twin = object.__new__(Model)
        vars(twin).update(vars(self), _state=State(self._initial_state))
        return twin

    def _in_order(self, feeds: Feeds) -> Sequence[Any]:
        if type(feeds) is dict and tuple(feeds) == self._names:  # the usual call, and the quickest
            return tuple(feeds.values())
        if isinstance(feeds, list | tuple):
            return feeds
        if not isinstance(feeds, Mapping):
            hint = "call the model itself to pass arrays in order"
            raise InputError(f"run takes a dict of inputs by name, not a {type(feeds).__name__}", hint)
        names = self._names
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
                arrays[i] = self._accept(port, x)
        general = self._general or self._specialiser.variant(arrays, {})
        try:
            return general.run(arrays, timings)
        except GuardFailed as failure:
            return self._specialiser.retry(general, failure, arrays, timings)
