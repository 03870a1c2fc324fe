"""If, Loop and Scan."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from oarlock import ops
from oarlock.errors import GraphError
from oarlock.frontends import lists, ranks
from oarlock.frontends.onnx import draws
from oarlock.frontends.onnx.registry import Ints, Subgraph, maps, size, tensor
from oarlock.ir import BOOL, I64, Size, Value, sizes


class _Unlike(Exception):
    """The branches of an If cannot share the types of their results."""


@maps("If")
def if_(cond: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    """The branches may differ in their ranks and empty optionals, and one may not fit what it reads."""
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
    return isinstance(a, lists.TensorList) and isinstance(b, lists.TensorList)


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
        with draws.in_trip(i):
            wanted, *results = map(ranks.settled, body(i, true, *state))
        return [go_on(i + 1, wanted), i + 1, *results]

    start, true = ops.constant(0, I64), ops.constant(True)
    enters = go_on(start, true if cond is None else cond)
    if None not in v_initial:
        return tuple(lists.loop(enters, step, [start, *v_initial])[1:])

    # An optional that is empty at first gets its type from the first trip, which is therefore taken apart.
    carried, emitted = 1 + len(v_initial), list[Value]()

    def entered() -> list[Any]:
        again, *first = step(start, *v_initial)
        last = lists.loop(again, step, first[:carried])
        emitted[:] = (ops.concat([ops.expand_dims(a, 0), b]) for a, b in zip(first[carried:], last[carried:]))
        return [*last[1:carried], *emitted]

    def skipped() -> list[Any]:
        shapes = ([0, *(n if isinstance(n, int) else 0 for n in y.shape[1:])] for y in emitted)
        return [*v_initial, *(ops.full(shape, 0, y.dtype) for shape, y in zip(shapes, emitted))]

    return if_(enters, then_branch=entered, else_branch=skipped)


@maps("Scan", since=8)
def scan_8(
    sequence_lens: Value | None = None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = (),
) -> tuple[Value, ...]:
    """Scans each entry of a batch up to its own length. What it emits is padded with zeros."""
    carried, (batch, longest) = len(operands) - num_scan_inputs, operands[-1].shape[:2]

    def one_entry(i: Value, *entry: Value) -> list[Value]:
        length = size(ops.take(sequence_lens, i)) if sequence_lens else longest
        scanned = (ops.narrow(x, 0, 0, length) for x in entry[carried:])
        with draws.in_trip(i):
            results = scan(
                *entry[:carried],
                *scanned,
                body=body,
                num_scan_inputs=num_scan_inputs,
                scan_input_directions=directions,
            )
        padded = (ops.pad(y, [(0, longest - length), *[(0, 0)] * (y.rank - 1)]) for y in results[carried:])
        return [*results[:carried], *padded]

    return tuple(ops.fold(one_entry, [], [ops.iota(batch), *operands]))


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
        with draws.in_trip(given[-1]):
            return [tensor(ranks.settled(y)) for y in body(*given[:-1])]

    state = [tensor(x) for x in operands[:-num_scan_inputs]]
    inputs = _scanned(operands[len(state) :], scan_input_axes, scan_input_directions)
    rows = [ops.flip(ops.move_axis(x, axis, 0), flips) for x, axis, flips in inputs]
    results = ops.fold(step, state, [*rows, ops.iota(rows[0].shape[0])])
    outputs = _scanned(results[len(state) :], scan_output_axes, scan_output_directions)
    return *results[: len(state)], *(ops.move_axis(ops.flip(y, flips), 0, axis) for y, axis, flips in outputs)


def _scanned(tensors: Sequence[Value], axes: Ints, directions: Ints) -> Iterable[tuple[Value, int, Ints]]:
    """Each tensor with its scanned axis, and with the axes to flip once that stands first."""
    zeros = (0,) * len(tensors)
    flips = [(0,) if backwards else () for backwards in directions or zeros]
    return zip(tensors, axes or zeros, flips, strict=True)
