"""Matrix products and every kind of convolution, each stated as one batch of matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from oarlock import ops
from oarlock.backends.fusion.accesses import loop_index, loops_of, margins_of
from oarlock.backends.fusion.sites import Site
from oarlock.backends.geometry import Geometry
from oarlock.backends.loopnest.formulas import Apply, Formula, Load, Store
from oarlock.backends.loopnest.stores import site_store
from oarlock.ir import Shape, Size, Symbol, sizes
from oarlock.program import Buffer, View


@dataclass(frozen=True)
class Factor:
    """buffer[address] where no margin is negative, and 0 elsewhere."""

    buffer: Buffer
    address: Size
    margins: Shape

    @classmethod
    def of(cls, view: View, index: Sequence[Size]) -> Factor:
        return cls(view.buffer, view.address(index), margins_of(index, view.shape))


@dataclass(frozen=True)
class Contraction:
    """result[index] = the sum over `depth` of a * b. a does not vary with `columns`, nor b with `rows`.

    The limits of `depth` may vary with `batch`. An `index` outside the result is not stored.
    """

    batch: list[Symbol]
    rows: list[Symbol]
    columns: list[Symbol]
    depth: list[Symbol]
    a: Factor
    b: Factor
    index: Shape

    @classmethod
    def of(cls, axes: Sequence[Sequence[Size]], a: Factor, b: Factor, index: Shape) -> Contraction:
        """From the indices of its batch, rows, columns and depth. An axis of length 1 needs no loop."""
        batch, rows, columns, depth = (loops_of(tuple(group)) for group in axes)
        return cls(batch, rows, columns, depth, a, b, index)


def finish(site: Site, index: Shape, total: Formula) -> Store:
    """Adds any bias to the anchor's sum at `index`, applies the epilogue and stores."""
    for bias in site.operands[2:]:
        addend = Load(bias.dtype, sizes=(bias.address(index[-1:]),), buffer=bias.buffer)
        total = Apply(total.dtype, (total, addend), function="add")
    return site_store(site, index, total)


def contraction(site: Site) -> Contraction:
    assert site.anchor is not None
    op, shape, (a, b) = site.anchor.op, site.anchor.output.shape, site.operands[:2]
    match op:
        case ops.Conv():
            return _convolution(op, a, b, shape)
        case ops.ConvTranspose():
            return _transposed_convolution(op, a, b, shape)
        case ops.ConvFilterGradient():
            return _filter_gradient(op, a, b, shape)
    return _matrix_product(a, b, shape)


def _matrix_product(a: View, b: View, shape: Shape) -> Contraction:
    """Leading axes along which b stays the same count as rows."""
    *leading, i, j, k = loop_index((*shape, a.shape[-1]))
    left, right = (
        Factor.of(x, ops.broadcast_index((*leading, *last), x.shape))
        for x, last in ((a, (i, k)), (b, (k, j)))
    )
    batch = [s for s in loops_of(tuple(leading)) if s in sizes.symbols_of([right.address])]
    rows = [s for s in loops_of((*leading, i)) if s not in batch]
    return Contraction.of([batch, rows, [j], [k]], left, right, (*leading, i, j))


def _channels(groups: int, filter_shape: Shape) -> tuple[Size, Size, Size, Size, Size]:
    """A group, an input and an output channel within it, and those two channels among all."""
    inputs, outputs = filter_shape[-2], filter_shape[-1] // groups
    g, i, o = loop_index((groups, inputs, outputs))
    return g, i, o, g * inputs + i, g * outputs + o


def _convolution(op: ops.Conv, x: View, w: View, shape: Shape) -> Contraction:
    pixel, taps = loop_index(shape[:-1]), loop_index(w.shape[:-2])
    g, i, o, source, channel = _channels(op.groups, w.shape)
    a, b = Factor.of(x, (pixel[0], *op.seen_by(pixel[1:], taps), source)), Factor.of(w, (*taps, i, channel))
    return Contraction.of([[g], pixel, [o], [*taps, i]], a, b, (*pixel, channel))


def _filter_gradient(op: ops.ConvFilterGradient, x: View, dy: View, shape: Shape) -> Contraction:
    pixel, taps = loop_index(dy.shape[:-1]), loop_index(shape[:-2])
    g, i, o, source, channel = _channels(op.groups, shape)
    a, b = Factor.of(x, (pixel[0], *op.seen_by(pixel[1:], taps), source)), Factor.of(dy, (*pixel, channel))
    return Contraction.of([[g], [*taps, i], [o], pixel], a, b, (*taps, i, channel))


def _transposed_convolution(op: ops.ConvTranspose, x: View, w: View, shape: Shape) -> Contraction:
    """Phases that can read the same inputs become columns of one product; others, products of their own."""
    g, i, o, source, channel = _channels(op.groups, w.shape)
    (n,) = loop_index(shape[:1])
    batch, rows, columns, depth = [g], [n], list[Size](), list[Size]()
    inputs, weights, outputs = [], [], []
    for axis in Geometry.of(op, x.shape, w.shape, shape).axes:
        (phase,), is_even = loop_index((axis.phases,)), axis.kernel % axis.phases == 0
        axis, extra = axis.aligned() if is_even else (axis, 0)
        first = 0 if is_even else axis.first_tap(phase)
        position, step = loop_index((axis.positions, axis.taps - first))
        (columns if is_even else batch).append(phase)
        rows.append(position)
        depth.append(step)
        inputs.append(axis.input(position, 0 if is_even else phase, first + step))
        weights.append(axis.weight(phase, first + step))
        outputs.append(axis.output(position, phase) - extra)
    a, b = Factor.of(x, (n, *inputs, source)), Factor.of(w, (*weights, i, channel))
    return Contraction.of([batch, rows, [*columns, o], [*depth, i]], a, b, (n, *outputs, channel))
