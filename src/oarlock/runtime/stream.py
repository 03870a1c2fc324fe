"""A sequence of runs of one model, in which some outputs stay inside as the next run's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from oarlock.errors import InputError
from oarlock.ir import BOOL, Array, Symbol, sizes
from oarlock.ir.signature import PLAIN
from oarlock.runtime.caches import Cache
from oarlock.runtime.calls import Callee, Feeds, Variants, execute, median_timings
from oarlock.runtime.ports import Port
from oarlock.runtime.state import Turns
from oarlock.runtime.timing import Timing

#: The input by which Optimum's merged decoders tell their first step from the later ones. In those, an
#: empty output means that its state stays as it is.
_SWITCH = Port("use_cache_branch", (1,), BOOL)
_PASTS = "past_key_values", "past"


class Stream(Callee):
    """What `Model.stream` gives. Threads take turns at one stream, and different streams run at once."""

    def __init__(self, variants: Variants, state: Mapping[str, str] | None = None) -> None:
        self._given, self._turns = state if state is None else dict(state), Turns()
        self._pairs = pairs = _pairs(variants, state)
        ports = variants.inputs
        self._switch = ports.index(_SWITCH) if _SWITCH in ports else None
        self._fed = [i for i in range(len(ports)) if i not in pairs and i != self._switch]
        self._returned = [i for i in range(len(variants.outputs)) if i not in pairs.values()]
        super().__init__(
            variants, [ports[i] for i in self._fed], [variants.outputs[i] for i in self._returned]
        )
        growing = {i: _growing_axes(variants, i, result) for i, result in pairs.items()}
        self._batch_axes = {i: _batch_axis(ports[i], axes) for i, axes in growing.items()}
        self._later = variants
        if self._switch is not None or any(growing.values()):
            kept = tuple((ports[i].name, variants.outputs[result].name) for i, result in pairs.items())
            self._later = variants.keeping(kept, None if self._switch is None else _SWITCH.name)
        self._arrays: list[Any] = []  # for all inputs: None but for the state that is there already
        self._has_past = False
        self.reset()

    def run(self, feeds: Feeds) -> list[Array]:
        """The outputs that are not state. A run that fails does not advance the stream."""
        given = self._accepted(self._in_order(feeds))
        with self._turns.lock():
            arrays = self._with_state(given)
            outputs: list[Any] = execute(self._current(), arrays, None)
            skips_empty = self._has_past and self._switch is not None
            for state, result in self._pairs.items():
                if (y := outputs[result]) is not arrays[state] and not (skips_empty and 0 in y.shape):
                    # On the host: an input on a GPU would tell the next run to leave its outputs there.
                    arrays[state] = y if type(y) is Cache else np.asarray(y)
            for i in self._fed:
                arrays[i] = None
            self._arrays, self._has_past = arrays, True
        return [outputs[i] for i in self._returned]

    def __call__(self, *arrays: Any) -> Any:
        """`run` with the inputs in order. A single output comes back bare."""
        outputs = self.run(arrays)
        return outputs[0] if len(outputs) == 1 else outputs

    def profile(self, feeds: Feeds, runs: int = 10) -> list[Timing]:
        """As `Model.profile`, for the next step, which is not taken."""
        given = self._accepted(self._in_order(feeds))
        with self._turns.lock():
            return median_timings(partial(execute, self._current(), self._with_state(given)), runs)

    @property
    def state(self) -> dict[str, Array]:
        """Copies of what the next run starts from, by the inputs' names. Zeros that await it are left out."""
        with self._turns.lock():
            return {self._variants.inputs[i].name: np.array(x) for i, x in self._held().items()}

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Starts again, from copies of the arrays in `state`, and otherwise from zeros and empty caches."""
        ports, own = self._variants.inputs, self._variants.state
        positions = {ports[i].name: i for i in self._pairs}
        arrays: list[Any] = [*[None] * (len(ports) - len(own)), *map(np.array, own)]
        for name, given in (state or {}).items():
            if name not in positions:
                raise InputError(
                    f"there is no state {name!r}", hint=f"the stream keeps {', '.join(positions)}"
                )
            arrays[positions[name]] = np.array(ports[positions[name]].accept(given), order="C")
        with self._turns.lock():
            self._arrays, self._has_past = arrays, bool(state)

    def reorder(self, rows: Sequence[int] | Array, axis: int | None = None) -> None:
        """Row i of the batch goes on from what was row rows[i]. Rows may be repeated or dropped.

        The batch is a state's first open axis that does not grow, or else its first, unless `axis` says.
        """
        order = np.asarray(rows)
        if order.ndim != 1 or order.dtype.kind not in "iu":
            raise InputError(f"rows must be a list of integers, not {order.dtype.name}{list(order.shape)}")
        with self._turns.lock():
            held = self._held()
            axes = {i: self._batch_axes[i] or 0 if axis is None else axis for i in held}
            for i, x in held.items():
                is_axis = 0 <= axes[i] < len(x.shape)
                if not is_axis or ((order < 0) | (order >= x.shape[axes[i]])).any():
                    name, hint = self._variants.inputs[i].name, "name the batch's axis if it is another"
                    problem = f"state {name!r} of shape {list(x.shape)} has no rows {order.tolist()}"
                    raise InputError(f"{problem} on axis {axes[i]}", hint)
            for i, x in held.items():
                self._arrays[i] = _reordered(x, order, axes[i])

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._variants, self._given), (self.state, self._has_past)

    def __setstate__(self, saved: tuple[dict[str, Array], bool]) -> None:
        self.reset(saved[0])
        self._has_past = saved[1]

    def _current(self) -> Variants:
        return self._later if self._has_past or self._switch is None else self._variants

    def _held(self) -> dict[int, Any]:
        return {i: self._arrays[i] for i in self._pairs if self._arrays[i] is not None}

    def _with_state(self, given: Sequence[Any]) -> list[Any]:
        arrays = self._arrays.copy()
        for i, x in zip(self._fed, given):
            arrays[i] = x
        for i in self._pairs:
            if arrays[i] is None:
                arrays[i] = self._zeros(i, given)
        if self._switch is not None:
            arrays[self._switch] = np.array([self._has_past])
        return arrays

    def _zeros(self, state: int, given: Sequence[Any]) -> Array:
        """The batch is that of a namesake axis, or else the first input's. Other open axes are empty."""
        port, batch_axis = self._variants.inputs[state], self._batch_axes[state]
        if not port.form.has_rank:
            raise InputError(
                f"the file does not say what shape {port.name!r} has", "pass its start to `reset`"
            )
        fed = [
            axis for x, array in zip(self.inputs, given) for axis in zip(x.shape, getattr(array, "shape", ()))
        ]
        shape = [size if isinstance(size, int) else 0 for size in port.shape]
        if batch_axis is not None:
            shape[batch_axis] = dict(fed).get(port.shape[batch_axis], fed[0][1] if fed else 1)
        return np.zeros(shape, port.dtype)


def _pairs(variants: Variants, state: Mapping[str, str] | None) -> dict[int, int]:
    """The position of each state's output, by that of its input. The model's own variables are among them."""
    inputs, outputs = (
        {port.name: i for i, port in enumerate(x)} for x in (variants.inputs, variants.outputs)
    )
    pairs = {len(variants.inputs) - n: len(variants.outputs) - n for n in range(len(variants.state), 0, -1)}
    if state is None:
        guesses = ((y, past + y.removeprefix("present")) for y in outputs for past in _PASTS)
        state = {y: x for y, x in guesses if y.startswith("present") and x in inputs}
    if not isinstance(state, Mapping) or not (state or pairs):
        hint = f"pass {{output: input}}, with outputs among {list(outputs)} and inputs among {list(inputs)}"
        raise InputError("it is not known which outputs are the model's state", hint)
    for y, x in state.items():
        for kind, name, names in ("output", y, outputs), ("input", x, inputs):
            if name not in names:
                raise InputError(f"there is no {kind} {name!r}", f"the {kind}s are {', '.join(names)}")
        before, after = variants.inputs[inputs[x]], variants.outputs[outputs[y]]
        if inputs[x] in pairs:
            raise InputError(f"two outputs are to become the input {x!r}")
        are_tensors = not any(port.form.is_sequence or port.form.is_optional for port in (before, after))
        if before.dtype != after.dtype or not are_tensors or not _may_fit(after, before):
            raise InputError(f"the output {after} cannot become the input {before}")
        pairs[inputs[x]] = outputs[y]
    return pairs


def _may_fit(output: Port, port: Port) -> bool:
    fixed = [(a, b) for a, b in zip(output.shape, port.shape) if isinstance(a, int) and isinstance(b, int)]
    fits = len(output.shape) == len(port.shape) and all(a == b for a, b in fixed)
    return fits or output.form != PLAIN or port.form != PLAIN or 0 in output.shape


def _growing_axes(variants: Variants, state: int, result: int) -> list[int]:
    """Those on which the output's size follows from the input's, and is more than 0 even if that is 0."""
    if not variants.general:
        return []
    program = variants.general.compiled.program
    return [
        axis
        for axis, (before, after) in enumerate(
            zip(program.inputs[state].shape, program.outputs[result].shape)
        )
        if isinstance(before, Symbol) and before in sizes.symbols_of([after])
        if sizes.estimate(sizes.substitute(after, {before: 0}), 2) > 0
    ]


def _batch_axis(port: Port, growing: Sequence[int]) -> int | None:
    return next((i for i, size in enumerate(port.shape) if isinstance(size, str) and i not in growing), None)


def _reordered(x: Any, order: Array, axis: int) -> Any:
    """Beams mostly stay where they are, so a batch of the same size has just the other rows copied."""
    if x.shape[axis] != len(order):
        return np.take(np.asarray(x), order, axis)
    rows, (moved,) = np.moveaxis(np.asarray(x), axis, 0), np.nonzero(order != np.arange(len(order)))
    rows[moved] = rows[order[moved]]
    return x
