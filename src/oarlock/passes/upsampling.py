"""Rules that convolve a tensor before it is upsampled, where it has fewer pixels."""

import math
from typing import Any

import numpy as np

from oarlock import ops
from oarlock.ir import Size, Value
from oarlock.ops import Concat, Conv, ConvTranspose, Gather, Repeat
from oarlock.passes.patterns import Const, P, Values, array_of
from oarlock.passes.rules import Context, Decline, Outcome, rule
from oarlock.passes.savings import NO_GAIN, conv_cost, traffic

_LARGEST_FILTER = 1 << 24  # elements


@rule(P.conv(P.repeat(P.x).named("large"), P.w, P.b), exact=False, shared=True)
def convolve_before_repeat(
    conv: Conv, repeat: Repeat, large: Value, w: Const, b: Value, context: Context
) -> Outcome:
    """conv(repeat(x), w) = conv_transpose(x, w'), where w' sums the taps that see copies of one pixel."""
    if not _is_upsampled(large, conv, w):
        return Decline("it needs stride 1, and a spatial repeat that is modest but no less than the dilation")
    y, cost = _conv_of_repeat(conv, large, w, b)
    return y if cost < conv_cost(context.node.output) + traffic(large) else NO_GAIN


@rule(P.conv(P.add(P.near, P.far).named("large"), P.w, P.b), exact=False)
def convolve_before_interpolation(conv: Conv, large: Value, w: Const, b: Value, context: Context) -> Outcome:
    """conv1x1(interpolate(x), w, b) = interpolate(conv1x1(x, w)) + b."""
    if not (conv.is_per_pixel(w) and _blended(large)):
        return None
    y, cost = _conv_of_blend(conv, large, w)
    return y + b if cost < conv_cost(context.node.output) + traffic(large) else NO_GAIN


@rule(P.conv(P.concat(*P.parts), P.w, P.b), exact=False)
def split_conv_of_concat(
    conv: Conv, concat: Concat, parts: Values, w: Const, b: Value, context: Context
) -> Outcome:
    """conv(concat(a, b), w) = conv(a, w[:n]) + conv(b, w[n:]), which pays where a part is upsampled."""
    upsampled = [x for x in parts if _is_upsampled(x, conv, w) or (conv.is_per_pixel(w) and _blended(x))]
    if not upsampled or conv.groups > 1 or concat.axis != w.rank - 1:
        return None
    if not all(isinstance(x.shape[-1], int) and x.shape[-1] for x in parts):
        return None
    ends = np.cumsum(ops.numbers(x.shape[-1] for x in parts))
    shares = list(zip(parts, map(ops.constant, np.split(array_of(w), ends[:-1], axis=-2)), strict=True))
    biases = iter([b, *[ops.full_like(b, 0)] * len(parts)])
    terms = [_conv_of_upsampled(conv, x, share, next(biases)) for x, share in shares if x in upsampled]
    if rest := [(x, share) for x, share in shares if x not in upsampled]:
        xs, filters = zip(*rest, strict=True)
        y = conv(ops.concat(xs, -1), ops.concat(filters, -2), next(biases))
        terms.append((y, conv_cost(y)))
    (first, *others), costs = zip(*terms, strict=True)
    if sum(costs) + traffic(*others) >= conv_cost(context.node.output) + traffic(*upsampled):
        return NO_GAIN
    total: Value = sum(others, first)
    return total


def _conv_of_upsampled(conv: Conv, large: Value, w: Const, b: Value) -> tuple[Value, float]:
    if isinstance(large.op, Repeat):
        return _conv_of_repeat(conv, large, w, b)
    y, cost = _conv_of_blend(conv, large, w)
    return y + b, cost


_BLEND = (P.left(P.x, P.i) * P.s + P.right(P.x, P.j) * P.t).constrained({"left": Gather, "right": Gather})


def _blended(y: Value) -> dict[str, Any] | None:
    """The parts of y = x[i] * s + x[j] * t, if it mixes pixels and treats all channels alike."""
    for parts, _ in _BLEND.matches(y, ({}, ())):
        are_alike = all(parts[name].shape[-1:] in ((), (1,)) for name in "ijst")
        keeps_channels = y.rank - 1 not in (*parts["left"].axes, *parts["right"].axes)
        if are_alike and keeps_channels and parts["x"].rank == y.rank:
            return parts
    return None


def _conv_of_blend(conv: Conv, large: Value, w: Value) -> tuple[Value, float]:
    """conv1x1(large, w) from the tensor that `large` interpolates, axis after axis, and its cost."""
    if not (parts := _blended(large)):
        y = conv(large, w, ops.full(w.shape[-1:], 0, w.dtype))
        return y, conv_cost(y)
    small, cost = _conv_of_blend(conv, parts["x"], w)
    y = parts["left"](small, parts["i"]) * parts["s"] + parts["right"](small, parts["j"]) * parts["t"]
    return y, cost + traffic(y)


def _is_upsampled(large: Value, conv: Conv, w: Value) -> bool:
    """Whether `large` is a repeat that `_conv_of_repeat` can take apart."""
    if not isinstance(large.op, Repeat) or 0 in large.shape:
        return False
    batch, *factors, channels = large.op.factors
    has_gaps = any(dilation > factor for dilation, factor in zip(conv.dilations, factors, strict=True))
    reaches = _reaches(conv, w)
    taps = math.prod(np.add(list(map(_distinct_phases, factors, reaches, conv.pads)), reaches).tolist())
    fits = conv.is_per_pixel(w) or taps * math.prod(ops.numbers(w.shape[-2:])) <= _LARGEST_FILTER
    return {batch, channels, *conv.strides} == {1} and fits and not has_gaps


def _reaches(conv: Conv, w: Value) -> list[int]:
    """The distance from the first tap to the last on each axis."""
    return [extent - 1 for extent in ops.numbers(conv.extents(w.shape[:-2]))]


def _conv_of_repeat(conv: Conv, large: Value, w: Const, b: Value) -> tuple[Value, float]:
    """conv(large, w, b) from the tensor that `large` repeats, and its cost.

    Pixel i reaches output i * f + r + pad - t * dilation through each of its copies r and each tap t.
    """
    (x,), repeat = large.node.inputs, large.op
    assert isinstance(repeat, Repeat)
    if conv.is_per_pixel(w):
        return repeat(y := conv(x, w, b)), conv_cost(y)
    taps, wanted = array_of(w), repeat.factors[1:-1]
    reaches = _reaches(conv, w)
    factors = tuple(map(_distinct_phases, wanted, reaches, conv.pads))
    summed = np.zeros([*np.add(factors, reaches), *taps.shape[-2:]], taps.dtype)
    for tap in np.ndindex(taps.shape[:-2]):
        firsts = np.subtract(reaches, np.multiply(tap, conv.dilations))
        summed[tuple(map(slice, firsts, firsts + factors))] += taps[tap]
    pads = tuple((r - before, r - after) for r, (before, after) in zip(reaches, conv.pads, strict=True))
    y = ConvTranspose(factors, pads, (1,) * len(factors), conv.groups)(x, ops.constant(summed), b)
    cost = conv_cost(y)
    for axis, (phases, factor) in enumerate(zip(factors, wanted, strict=True), 1):
        if phases < factor:
            y = _stretch_middle(y, axis, factor)
    return y, cost


def _distinct_phases(factor: int, reach: int, pads: tuple[Size, Size]) -> int:
    """A centred window of three sees a neighbour from a pixel's first and last copies only."""
    return min(factor, 3) if (reach, pads) == (2, (1, 1)) else factor


def _stretch_middle(x: Value, axis: int, length: int) -> Value:
    """Each a, b, c along `axis` as a, b, ..., b, c of `length`. The back ends make this mere addressing."""
    count = x.shape[axis] // 3
    triples = ops.reshape(x, ops.replaced(x.shape, axis, count, 3))
    repeated = ops.repeat(triples, ops.replaced((1,) * triples.rank, axis + 1, length - 2))
    return ops.reshape(
        ops.narrow(repeated, axis + 1, length - 3, length), ops.replaced(x.shape, axis, count * length)
    )


RULES = (convolve_before_repeat, convolve_before_interpolation, split_conv_of_concat)
