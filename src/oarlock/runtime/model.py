"""The object that users hold: it checks inputs, and picks or compiles the variant that can run them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from oarlock.ir import Array
from oarlock.runtime.calls import Callee, Feeds, Variants, execute, median_timings
from oarlock.runtime.ports import Port
from oarlock.runtime.state import State
from oarlock.runtime.stream import Stream
from oarlock.runtime.timing import Timing


class Model(Callee):
    """A compiled model. Any number of threads may run it at once; if it has state, they take turns."""

    #: Constants that `run` also takes by name, in place of the file's values.
    overridable: tuple[Port, ...]
    metadata: dict[str, str]

    def __init__(self, variants: Variants) -> None:
        edges, state = (variants.inputs, variants.outputs), variants.state
        super().__init__(variants, *(ports[: len(ports) - len(state)] for ports in edges))
        self.overridable, self.metadata = variants.overridable, variants.metadata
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
        return median_timings(partial(self._run, arrays, state), runs)

    def stream(self, state: Mapping[str, str] | None = None) -> Stream:
        """A sequence of runs in which each output that `state` names becomes that input of the next run.

        By default each `present...` becomes its `past_key_values...` or `past...`.
        """
        return Stream(self._variants, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._variants,), self._state and self._state.arrays

    def __setstate__(self, arrays: Sequence[Array]) -> None:
        self._state = State(arrays)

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

    def _run(
        self, given: Sequence[Any], state: Sequence[Array] = (), timings: list[Timing] | None = None
    ) -> list[Array]:
        return execute(self._variants, [*self._accepted(given), *state], timings)
