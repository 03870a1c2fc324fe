"""Rules that use the linearity of convolution to do less arithmetic or move less memory."""

import math

import numpy as np

from oarlock import ops
from oarlock.ir import Value
from oarlock.ops import Concat, Conv, Convolution, ConvTranspose, Reduce, Repeat
from oarlock.passes.cost import conv_cost, elements, traffic
from oarlock.passes.idioms import averaged
from oarlock.passes.patterns import Const, P, Values, array_of
from oarlock.passes.rules import Decline, Outcome, Site, rule

_NO_GAIN = Decline("it would cost more than it saves")


def _is_per_pixel(conv: Convolution, w: Value) -> bool:
    """Whether each output pixel is a function of the input pixel in the same place."""
    return {*w.shape[:-2], *conv.strides} == {1} and not _is_padded(conv)


def _is_padded(conv: Convolution) -> bool:
    return any(pair != (0, 0) for pair in conv.pads)


def _zeros(like: Value) -> Value:
    return ops.full(like.shape, 0, like.dtype)


@rule(P.conv(P.repeat(P.x), P.w, P.b), shared=True)
def convolve_before_repeat(conv: Conv, repeat: Repeat, x: Value, w: Value, b: Value) -> Outcome:
    """conv1x1(repeat(x)) = repeat(conv1x1(x))."""
    return repeat(conv(x, w, b)) if _is_per_pixel(conv, w) and repeat.factors[-1] == 1 else None


@rule(P.conv(P.repeat(P.x), P.w, P.b), exact=False, shared=True)
def transpose_conv_of_repeat(conv: Conv, repeat: Repeat, x: Value, w: Const, b: Value, site: Site) -> Outcome:
    """conv(repeat(x, f), w) = conv_transpose(x, w'), at stride f, where w' sums taps that see one pixel."""
    if not _spreads(conv, repeat, x):
        return Decline("it needs stride 1, and a spatial repeat that is no shorter than the dilation")
    y = _conv_of_repeat(conv, repeat, x, w, b)
    return y if conv_cost(y) < conv_cost(site.node.output) + traffic(site.node.inputs[0]) else _NO_GAIN


def _spreads(conv: Conv, repeat: ops.Op, x: Value) -> bool:
    if not isinstance(repeat, Repeat) or 0 in x.shape:
        return False
    batch, *factors, channels = repeat.factors
    has_gaps = any(dilation > factor for dilation, factor in zip(conv.dilations, factors, strict=True))
    return {batch, channels, *conv.strides} == {1} and not has_gaps


def _conv_of_repeat(conv: Conv, repeat: Repeat, x: Value, w: Const, b: Value) -> Value:
    """Pixel i reaches output i * f + r + pad - t * dilation through each of its copies r and each tap t."""
    taps, factors = array_of(w), repeat.factors[1:-1]
    reaches = [extent - 1 for extent in ops.numbers(conv.extents(w.shape[:-2]))]
    summed = np.zeros([*np.add(factors, reaches), *taps.shape[-2:]], taps.dtype)
    for tap in np.ndindex(taps.shape[:-2]):
        firsts = np.subtract(reaches, np.multiply(tap, conv.dilations))
        summed[tuple(map(slice, firsts, firsts + factors))] += taps[tap]
    pads = tuple((r - before, r - after) for r, (before, after) in zip(reaches, conv.pads, strict=True))
    return ConvTranspose(factors, pads, (1,) * len(factors), conv.groups)(x, ops.constant(summed), b)


@rule(P.conv(P.concat(*P.parts), P.w, P.b), exact=False)
def split_conv_of_concat(
    conv: Conv, concat: Concat, parts: Values, w: Const, b: Value, site: Site
) -> Outcome:
    """conv(concat(a, b), w) = conv(a, w[:n]) + conv(b, w[n:]), which pays where a part is upsampled."""
    upsampled = [x for x in parts if x.node.inputs and _spreads(conv, x.op, x.node.inputs[0])]
    if not upsampled or conv.groups > 1 or concat.axis != w.rank - 1:
        return None
    if not all(isinstance(x.shape[-1], int) for x in parts):
        return None
    ends = np.cumsum(ops.numbers(x.shape[-1] for x in parts))
    filters = list(map(ops.constant, np.split(array_of(w), ends[:-1], axis=-2)))
    terms, rest = [], []
    for x, share in zip(parts, filters, strict=True):
        if x not in upsampled:
            rest.append((x, share))
        elif _is_per_pixel(conv, w):
            terms.append(x.op(conv(x.node.inputs[0], share, _zeros(b))))
        else:
            terms.append(_conv_of_repeat(conv, x.op, x.node.inputs[0], share, _zeros(b)))
    if rest:
        xs, shares = zip(*rest, strict=True)
        terms.append(conv(ops.concat(xs, -1), ops.concat(shares, -2), _zeros(b)))
    convs = [y.node.inputs[0] if isinstance(y.op, Repeat) else y for y in terms]
    if conv_cost(*convs) + traffic(*convs[1:]) >= conv_cost(site.node.output) + traffic(*upsampled):
        return _NO_GAIN
    return sum(terms[1:], terms[0] + b)


@rule(P.second(P.first(P.x, P.v, P.a).named("between"), P.w, P.b), exact=False)
def merge_convs(
    second: Conv, first: Conv, x: Value, v: Const, a: Const, between: Value, w: Const, b: Value, site: Site
) -> Outcome:
    """conv(conv(x, v, a), w, b) = conv(x, v @ w, a @ w + b), where one of the two filters is 1x1."""
    if first.groups > 1 or second.groups > 1:
        return None
    if _is_per_pixel(second, w):
        merged, v, w = first, v, ops.reshape(w, w.shape[-2:])
    elif _is_per_pixel(first, v) and not (_is_padded(second) and array_of(a).any()):
        merged, v, w = second, ops.reshape(v, v.shape[-2:]), w
    else:
        return Decline("neither filter is 1x1, or a bias is not added to the zero padding")
    y = merged(x, v @ w, ops.reduce_sum(a @ w, range(w.rank - 2)) + b)
    return y if conv_cost(y) < conv_cost(between, site.node.output) else _NO_GAIN


@rule(P.conv(P.x, P.w, P.b))
def spread_one_pixel(conv: ConvTranspose, x: Value, w: Value, b: Value, site: Site) -> Outcome:
    """conv_transpose(one pixel, w) = reshape(conv1x1(that pixel)), with all of w's taps side by side."""
    *kernel, inputs, outputs = ops.numbers(w.shape)
    ones, y = (1,) * len(kernel), site.node.output
    if x.shape[1:-1] != ones or y.shape[1:-1] != tuple(kernel) or _is_padded(conv) or conv.groups > 1:
        return None
    taps = ops.reshape(ops.move_axis(w, -2, 0), [*ones, inputs, math.prod(kernel) * outputs])
    return ops.reshape(Conv(ones, conv.pads, ones, 1)(x, taps, ops.tile(b, [math.prod(kernel)])), y.shape)


_TOTAL = P.total(P.conv(P.x, P.w, P.b).named("y"))


@rule(_TOTAL * P.by, _TOTAL / P.by, exact=False, shared=True)
def average_before_conv(
    total: Reduce, conv: Conv, x: Value, w: Value, b: Value, y: Value, site: Site
) -> Outcome:
    """mean(conv1x1(x)) = conv1x1(mean(x)) over pixels, so that a gate made from it need not wait for y."""
    if not (averaged(site.node.output) and _is_per_pixel(conv, w)) or y.rank - 1 in total.axes:
        return None
    if elements(x) > elements(y) and site.readers(y) > 1:
        return Decline("the convolution's input is larger than its result, which is needed anyway")
    return conv(ops.mean(x, total.axes, keepdims=True), w, b)


RULES = (
    convolve_before_repeat,
    transpose_conv_of_repeat,
    split_conv_of_concat,
    merge_convs,
    spread_one_pixel,
    average_before_conv,
)
