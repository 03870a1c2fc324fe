"""Any convolution, grouped or transposed, as a set of plain ones. Both targets' kernels start here.

A transposed convolution's outputs fall into stride_h x stride_w phases, and each phase is a dense convolution
with every stride-th tap: no zero is multiplied, and nothing is scattered. A branch is one group in one phase.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from oarlock import ops
from oarlock.ir import Shape, Size, Symbol, Value, ravel, sizes
from oarlock.ir.caching import cached_property


@dataclass(frozen=True)
class Axis:
    """One spatial axis. Position q of phase p is an output, and its taps read a row of inputs."""

    inputs: Size
    outputs: Size
    kernel: int
    stride: int
    dilation: int
    pad: Size
    pad_after: Size
    phases: int = 1  # the stride of a transposed convolution, whose dilation must then be 1
    is_reversed: bool = False  # whether its taps run backwards through the filter

    def transposed(self) -> Axis:
        """The axis of a transposed convolution with these attributes.

        At stride 1 that is a plain one with the complementary padding.
        """
        dilation, reach = self.dilation if self.kernel > 1 else 1, (self.kernel - 1) * self.dilation
        axis = replace(self, stride=1, dilation=dilation, phases=self.stride, is_reversed=True)
        if axis.phases > 1:
            assert dilation == 1, "see without_dilated_strides"
            return axis
        return replace(axis, pad=reach - self.pad, pad_after=reach - self.pad_after)

    def aligned(self) -> tuple[Axis, Size]:
        """The axis with some more outputs in front, so that all phases of a position read the same inputs.

        The second result is how many.
        """
        pad = self.pad // self.phases * self.phases
        return replace(self, outputs=self.outputs + self.pad - pad, pad=pad), self.pad - pad

    @property
    def taps(self) -> int:
        """The most taps that a phase has."""
        return -(-self.kernel // self.phases)

    @property
    def positions(self) -> Size:
        return sizes.ceil_div(self.outputs, self.phases)

    @property
    def is_padded(self) -> bool:
        """Whether a tap may fall outside the input."""
        if self.phases > 1:
            return (self.taps, self.pad, self.positions) != (1, 0, self.inputs)
        return not (sizes.is_nonnegative(-self.pad) and sizes.is_nonnegative(-self.pad_after))

    @property
    def is_tiled(self) -> bool:
        """Whether windows of several taps lie side by side, with no gap and no overlap."""
        return self.stride == self.kernel > 1 and (self.dilation, self.pad, self.pad_after) == (1, 0, 0)

    def first_tap(self, phase: Size) -> Size:
        """The taps before this one are zeros that make the phase's filter as long as the others."""
        return self.taps - sizes.ceil_div(self.kernel - phase, self.phases)

    def weight(self, phase: Size, tap: Size) -> Size:
        """Where in the filter a tap of a phase is."""
        return (self.taps - 1 - tap) * self.phases + phase if self.is_reversed else tap

    def output(self, position: Size, phase: Size) -> Size:
        return position * self.phases + (phase - self.pad) % self.phases

    def locate(self, output: Size) -> tuple[Size, Size]:
        """The position and phase of an output."""
        return output // self.phases, (output + self.pad) % self.phases

    def reach(self, output: Size) -> tuple[Size, Size]:
        """The first and last input that an output may read."""
        if self.phases == 1:
            return self.input(output, 0, 0), self.input(output, 0, self.taps - 1)
        last = (output + self.pad) // self.phases
        return last - (self.taps - 1), last

    def input(self, position: Size, phase: Size, tap: Size) -> Size:
        if self.phases == 1:
            return position * self.stride + tap * self.dilation - self.pad
        return position - (phase - self.pad) // self.phases + tap - (self.taps - 1)


@dataclass(frozen=True)
class Geometry:
    batch: Size
    axes: tuple[Axis, ...]
    groups: int
    depth: int  # input channels in a group
    columns: int  # output channels in a group

    @classmethod
    def of(cls, op: ops.Convolution, x: Shape, w: Shape, y: Shape) -> Geometry:
        """From the shapes of its input, filter and result."""
        *kernel, depth, outputs = ops.numbers(w)
        befores, afters = zip(*op.pads)
        axes = tuple(map(Axis, x[1:], y[1:], kernel, op.strides, op.dilations, befores, afters))
        if isinstance(op, ops.ConvTranspose):
            axes = tuple(axis.transposed() for axis in axes)
        return cls(y[0], axes, op.groups, depth, outputs // op.groups)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return sizes.symbols_of(axis.pad for axis in self.axes)

    @cached_property
    def taps(self) -> tuple[int, ...]:
        return tuple(axis.taps for axis in self.axes)

    @cached_property
    def phases(self) -> tuple[int, ...]:
        return tuple(axis.phases for axis in self.axes)

    @property
    def has_even_phases(self) -> bool:
        """Whether all phases have the same number of taps, so that no filter is filled up with zeros."""
        return all(axis.kernel % axis.phases == 0 for axis in self.axes)

    @property
    def pixels(self) -> Size:
        """The outputs of one branch."""
        return self.batch * sizes.product(axis.positions for axis in self.axes)

    @property
    def flops(self) -> Size:
        """By the textbook's algorithm."""
        products = sizes.product(
            axis.kernel * (axis.outputs if axis.phases == 1 else axis.inputs) for axis in self.axes
        )
        return 2 * self.batch * products * self.groups * self.depth * self.columns

    @property
    def branches(self) -> Size:
        return sizes.product(self.phases) * self.groups

    def filters(self, w: Value) -> Value:
        """w[*kernel, depth, outputs] as [branches, taps, depth, columns]."""
        n = len(self.axes)
        w = ops.pad(w, [*((0, axis.taps * axis.phases - axis.kernel) for axis in self.axes), (0, 0), (0, 0)])
        split = [size for axis in self.axes for size in (axis.taps, axis.phases)]
        w = ops.reshape(w, [*split, self.depth, self.groups, self.columns])
        w = ops.flip(w, [2 * i for i, axis in enumerate(self.axes) if axis.is_reversed])
        w = ops.transpose(w, [*range(1, 2 * n, 2), 2 * n + 1, *range(0, 2 * n, 2), 2 * n, 2 * n + 2])
        return ops.reshape(w, [self.branches, sizes.product(self.taps), self.depth, self.columns])

    def branch(self, phases: Sequence[Size], group: Size) -> Size:
        return ravel([*phases, group], [*self.phases, self.groups])

    def input_bounds(self, coordinates: Sequence[Size]) -> list[tuple[Size, Size]]:
        """The coordinates that may fall outside the input, each with its limit."""
        return [(at, axis.inputs) for at, axis in zip(coordinates, self.axes) if axis.is_padded]


def has_dilated_strides(op: ops.Windowed, w: Value) -> bool:
    return any(1 not in axis for axis in zip(w.shape, op.strides, op.dilations))


def without_dilated_strides(op: ops.ConvTranspose, x: Value, w: Value) -> tuple[ops.ConvTranspose, Value]:
    """The op and input that `Geometry` takes: a dilated axis has zeros between its pixels, and no stride."""
    strides, pads = list(op.strides), list(op.pads)
    for axis, (kernel, stride, dilation) in enumerate(zip(w.shape, op.strides, op.dilations)):
        if 1 not in (kernel, stride, dilation):
            x, strides[axis] = ops.spread(x, axis + 1, stride), 1
            pads[axis] = pads[axis][0], pads[axis][1] + stride - 1
    return op.replace(strides=tuple(strides), pads=tuple(pads)), x
