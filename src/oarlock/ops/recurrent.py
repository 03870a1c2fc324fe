"""Recurrent layers, one direction at a time: one product for all the inputs, then a loop over time.

Each takes x[time, batch, features] and states [batch, hidden], and returns y[time, batch, hidden] and the
last states. Past a sequence's entry in `lengths`, its state stands still and its output is zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from oarlock.ir import I64, Value, require
from oarlock.ops.control import fold
from oarlock.ops.elementwise import cast, sigmoid, tanh, where
from oarlock.ops.reshaping import expand_dims, positions, transpose
from oarlock.ops.slicing import split

Activation: TypeAlias = Callable[[Value], Value]


@dataclass(frozen=True)
class Recurrence:
    """The weights of one direction of one layer, with the gates stacked along their first axis."""

    input: Value  # [gates * hidden, features]
    hidden: Value  # [gates * hidden, hidden]
    input_bias: Value  # [gates * hidden]
    hidden_bias: Value  # [gates * hidden]
    reverse: bool = False
    lengths: Value | None = None  # [batch]
    #: What multiplies by the input's weights and by the state's, if that is no plain product.
    products: tuple[Callable[[Value], Value], Callable[[Value], Value]] | None = None

    def from_state(self, h: Value) -> Value:
        return (
            self.products[1](h) + self.hidden_bias
            if self.products
            else _project(h, self.hidden, self.hidden_bias)
        )

    def run(self, cell: Callable[..., Sequence[Value]], x: Value, state: Sequence[Value]) -> list[Value]:
        """Folds cell(projected input, *state) -> state over time. The first state is the output."""
        require(x.rank == 3, f"a recurrent layer takes [time, batch, features], not {x.type}")
        projections = (
            self.products[0](x) + self.input_bias
            if self.products
            else _project(x, self.input, self.input_bias)
        )

        def step(*values: Value) -> Sequence[Value]:
            *before, projected = values
            after = cell(projected, *before)
            return [*after, after[0]]

        def masked_step(*values: Value) -> Sequence[Value]:
            *before, projected, is_live = values
            *after, y = step(*before, projected)
            return [*(where(is_live, new, old) for new, old in zip(after, before)), where(is_live, y, 0)]

        if self.lengths is None:
            *last, y = fold(step, state, [projections], self.reverse)
        else:
            liveness = positions(x.shape, 0) < expand_dims(cast(self.lengths, I64), 1)
            *last, y = fold(masked_step, state, [projections, liveness], self.reverse)
        return [y, *last]


def _project(x: Value, weights: Value, bias: Value) -> Value:
    return x @ transpose(weights, (1, 0)) + bias


def _gates(x: Value, order: str, axis: int = -1) -> dict[str, Value]:
    return dict(zip(order, split(x, axis, [x.shape[axis] // len(order)] * len(order)), strict=True))


def rnn(x: Value, layer: Recurrence, h: Value, activation: Activation = tanh) -> list[Value]:
    """h = activation(W x + R h). Returns [y, h]."""
    return layer.run(lambda wx, h: [activation(wx + layer.from_state(h))], x, [h])


def gru(
    x: Value,
    layer: Recurrence,
    h: Value,
    order: str = "rzn",
    *,
    activations: Sequence[Activation] = (sigmoid, tanh),
    linear_before_reset: bool = True,
) -> list[Value]:
    """h = (1 - z) n + z h, with reset gate r, update gate z and candidate n in `order`. Returns [y, h]."""
    gate, squash = activations

    def cell(projected: Value, h: Value) -> list[Value]:
        wx, rh = _gates(projected, order), _gates(layer.from_state(h), order)
        r, z = gate(wx["r"] + rh["r"]), gate(wx["z"] + rh["z"])
        if linear_before_reset:
            past = r * rh["n"]
        else:
            past = _project(r * h, _gates(layer.hidden, order, 0)["n"], _gates(layer.hidden_bias, order)["n"])
        return [(1 - z) * squash(wx["n"] + past) + z * h]

    return layer.run(cell, x, [h])


def lstm(
    x: Value,
    layer: Recurrence,
    h: Value,
    c: Value,
    order: str = "ifgo",
    *,
    activations: Sequence[Activation] = (sigmoid, tanh, tanh),
    peepholes: Value | None = None,
    coupled: bool = False,
) -> list[Value]:
    """c = f c + i g and h = o tanh(c), with the gates in `order`. Returns [y, h, c].

    `peepholes` lets the gates other than g see c. If `coupled`, f is 1 - i.
    """
    gate, squash, squash_cell = activations

    def cell(projected: Value, h: Value, c: Value) -> list[Value]:
        sums = _gates(projected + layer.from_state(h), order)

        def opening(name: str, c: Value) -> Value:
            if not peepholes:
                return gate(sums[name])
            return gate(sums[name] + c * _gates(peepholes, order.replace("g", ""))[name])

        i = opening("i", c)
        c = (1 - i if coupled else opening("f", c)) * c + i * squash(sums["g"])
        return [opening("o", c) * squash_cell(c), c]

    return layer.run(cell, x, [h, c])
