"""If, Loop and Scan."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from oarlock import ops
from oarlock.errors import GraphError
from oarlock.frontends import lists, ranks
from oarlock.frontends.onnx.registry import Ints, Subgraph, maps, tensor
from oarlock.ir import BOOL, I64, Size, Value, sizes


class _Unlike(Exception):
    """The branches of an If cannot share the types of their results."""


@maps("If")
def if_(cond: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    """The branches may differ in their ranks, and one may not fit the ranks of what it reads."""
    branches = {1: then_branch, 0: else_branch}
    if (decided := ops.known(cond)) is not None and decided.dtype == BOOL:
        return tuple(branches[int(decided.item())]())
    traced: dict[int, Sequence[Any]] = {}

    def trace_both() -> Sequence[Any]:
        traced.update(ranks.attempts(branches, GraphError))
        if len(traced) < 2 or not all(map(_are_alike, traced[1], traced[0])):
            raise _Unlike
        return traced[1]

    try:
        return tuple(lists.if_else(cond, trace_both, lambda: traced[0]))
    except _Unlike:
        selector, likelier = _selector(cond)
    drafts = {case: partial(traced.__getitem__, case) for case in (likelier, 1 - likelier) if case in traced}
    return tuple(ranks.choose(selector, branches, drafts))


def _are_alike(a: Any, b: Any) -> bool:
    if isinstance(a, Value) and isinstance(b, Value):
        return a.rank == b.rank
    return not isinstance(a, ranks.Cases) and not isinstance(b, ranks.Cases)


def _selector(cond: Value) -> tuple[Size, int]:
    """A condition as 1 or 0, and the likelier of those. PyTorch's `squeeze` compares a size with 1."""
    core, if_equal = cond, 1
    while isinstance(core.op, ops.Reshape | ops.Cast) or core.op == ops.Elementwise("bitwise_not"):
        if_equal ^= isinstance(core.op, ops.Elementwise)
        (core,) = core.node.inputs
    if core.op != ops.Elementwise("equal") or any(ops.known(x) is None for x in core.node.inputs):
        (truth,) = ops.sizes_of(ops.cast(ops.cast(cond, BOOL), I64))
        return truth, 1
    (a,), (b,) = map(ops.sizes_of, core.node.inputs)
    is_equal = sizes.one_if_equal(a, b)
    return is_equal if if_equal else 1 - is_equal, if_equal


@maps("Loop")
def loop(
    M: Value | None = None, cond: Value | None = None, *v_initial: Any, body: Subgraph
) -> tuple[Any, ...]:
    def go_on(i: Value, wanted: Value) -> Value:
        wanted = ops.reshape(wanted, ())
        return wanted & (i < ops.reshape(M, ())) if M else wanted

    def step(i: Value, *state: Any) -> list[Any]:
        wanted, *results = map(ranks.settled, body(i, true, *state))
        return [go_on(i + 1, wanted), i + 1, *results]

    start, true = ops.constant(0, I64), ops.constant(True)
    return tuple(lists.loop(go_on(start, true if cond is None else cond), step, [start, *v_initial])[1:])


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
    def step(*given: Value) -> list[Value]:
        return [tensor(ranks.settled(y)) for y in body(*given)]

    state = [tensor(x) for x in operands[:-num_scan_inputs]]
    inputs = _scanned(operands[len(state) :], scan_input_axes, scan_input_directions)
    results = ops.fold(step, state, [ops.flip(ops.move_axis(x, axis, 0), flips) for x, axis, flips in inputs])
    outputs = _scanned(results[len(state) :], scan_output_axes, scan_output_directions)
    return *results[: len(state)], *(ops.move_axis(ops.flip(y, flips), 0, axis) for y, axis, flips in outputs)


def _scanned(tensors: Sequence[Value], axes: Ints, directions: Ints) -> Iterable[tuple[Value, int, Ints]]:
    """Each tensor with its scanned axis, and with the axes to flip once that stands first."""
    zeros = (0,) * len(tensors)
    flips = [(0,) if backwards else () for backwards in directions or zeros]
    return zip(tensors, axes or zeros, flips, strict=True)
