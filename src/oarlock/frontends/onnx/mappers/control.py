"""If, Loop and Scan."""

from collections.abc import Sequence
from itertools import zip_longest

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.onnx.registry import Ints, Subgraph, maps
from oarlock.ir import I64, Value


def _tensors(values: Sequence[Value]) -> Sequence[Value]:
    if not all(isinstance(value, Value) for value in values):
        raise Unsupported("only tensors can pass through a loop or a branch that is chosen at run time")
    return values


@maps("If")
def if_(cond: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    return tuple(ops.if_else(cond, lambda: _tensors(then_branch()), lambda: _tensors(else_branch())))


@maps("Loop")
def loop(
    M: Value | None = None, cond: Value | None = None, *v_initial: Value, body: Subgraph
) -> tuple[Value, ...]:
    def go_on(i: Value, wanted: Value) -> Value:
        wanted = ops.reshape(wanted, ())
        return wanted & (i < ops.reshape(M, ())) if M else wanted

    def step(i: Value, *state: Value) -> list[Value]:
        wanted, *results = _tensors(body(i, true, *state))
        return [go_on(i + 1, wanted), i + 1, *results]

    start, true = ops.constant(0, I64), ops.constant(True)
    return tuple(ops.loop(go_on(start, cond or true), step, [start, *_tensors(v_initial)])[1:])


@maps("Scan", since=9)
def scan(
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Value, ...]:
    def turned(x: Value, backwards: int) -> Value:
        return ops.flip(x, 0) if backwards else x

    state = _tensors(operands)[:-num_scan_inputs]
    inputs = zip_longest(operands[len(state) :], scan_input_axes, scan_input_directions, fillvalue=0)
    results = ops.fold(body, state, [turned(ops.move_axis(x, axis, 0), back) for x, axis, back in inputs])  # type: ignore[arg-type]
    outputs = zip_longest(results[len(state) :], scan_output_axes, scan_output_directions, fillvalue=0)
    return (*results[: len(state)], *(ops.move_axis(turned(y, back), 0, axis) for y, axis, back in outputs))  # type: ignore[arg-type]
