"""If, Loop and Scan."""

from collections.abc import Iterable, Sequence

from oarlock import ops
from oarlock.errors import GraphError, Unsupported
from oarlock.frontends.onnx.registry import Ints, Subgraph, contents, is_specialisable, maps
from oarlock.ir import I64, Size, Value


def _tensors(values: Sequence[Value]) -> Sequence[Value]:
    if not all(isinstance(value, Value) for value in values):
        raise Unsupported("only tensors can pass through a loop or a branch that is chosen at run time")
    return values


@maps("If")
def if_(cond: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    """If the branches cannot share a type and the condition compares sizes, it is assumed, under a guard."""
    if ops.known(cond) is not None or is_specialisable(cond):
        return tuple(then_branch() if contents(cond).item() else else_branch())
    try:
        return tuple(ops.if_else(cond, lambda: _tensors(then_branch()), lambda: _tensors(else_branch())))
    except (Unsupported, GraphError) as error:
        if not (comparison := _compared_sizes(cond)):
            raise
        a, b, holds_if_equal = comparison
        message = f"an If can only take the branch for equal sizes ({error.message})"
    return tuple(
        ops.expect_equal(y, a, b, message) for y in (then_branch if holds_if_equal else else_branch)()
    )


def _compared_sizes(cond: Value) -> tuple[Size, Size, bool] | None:
    """The sizes that a condition compares, as PyTorch's export of `squeeze` does with 1."""
    holds_if_equal = True
    while isinstance(cond.op, ops.Reshape | ops.Cast) or cond.op == ops.Elementwise("bitwise_not"):
        holds_if_equal ^= isinstance(cond.op, ops.Elementwise)
        (cond,) = cond.node.inputs
    if cond.op != ops.Elementwise("equal") or any(ops.known(x) is None for x in cond.node.inputs):
        return None
    (a,), (b,) = map(ops.sizes_of, cond.node.inputs)
    return a, b, holds_if_equal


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

    state = _tensors(operands)[:-num_scan_inputs]
    inputs = _scanned(operands[len(state) :], scan_input_axes, scan_input_directions)
    results = ops.fold(body, state, [ops.flip(ops.move_axis(x, axis, 0), flips) for x, axis, flips in inputs])
    outputs = _scanned(results[len(state) :], scan_output_axes, scan_output_directions)
    return *results[: len(state)], *(ops.move_axis(ops.flip(y, flips), 0, axis) for y, axis, flips in outputs)


def _scanned(tensors: Sequence[Value], axes: Ints, directions: Ints) -> Iterable[tuple[Value, int, Ints]]:
    """Each tensor with its scanned axis, and with the axes to flip once that stands first."""
    zeros = (0,) * len(tensors)
    flips = [(0,) if backwards else () for backwards in directions or zeros]
    return zip(tensors, axes or zeros, flips, strict=True)
