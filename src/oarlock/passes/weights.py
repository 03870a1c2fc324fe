"""Rules that fold constant factors, addends and padding into a neighbouring convolution or matrix product."""

from oarlock import ops
from oarlock.ir import Constant, Value, sizes
from oarlock.ops import Conv, Convolution, MatMul, Pad, Reshape
from oarlock.passes.decoders import has_cache, likely_half
from oarlock.passes.patterns import Const, P, Scalar
from oarlock.passes.rounding import wild_factor
from oarlock.passes.rules import Context, Decline, Outcome, rule

CONV = P.conv(P.x, P.w, P.b).named("y")
MATMUL = P.matmul(P.x, P.w).named("y")
SHIFTED = (P.x + P.a).named("shifted")


def _off_channels(c: Value, x: Value) -> Decline | None:
    """An objection unless `c` holds one value, or one for each channel of `x`."""
    is_vector = c.rank <= x.rank and all(size == 1 for size in c.shape[:-1])
    if not is_vector or c.shape[-1:] not in ((), (1,), x.shape[-1:]):
        return Decline(f"{c.type} is not one value for each channel of {x.type}")
    return None


def _vector(c: Value) -> Value:
    return ops.reshape(c, [-1])


def _like_filter(c: Value, w: Value, groups: int) -> Value:
    """One value for each input channel, as a factor of w[*kernel, inputs / groups, outputs]."""
    if c.type.count == 1:
        return _vector(c)
    by_group = ops.transpose(ops.reshape(c, [groups, -1]), [1, 0])
    return by_group if groups == 1 else ops.repeat(by_group, [1, sizes.as_int(w.shape[-1] // groups)])


def _widens(w: Const, context: Context) -> Decline | None:
    if context.analysis(has_cache) and likely_half(w) is not None:
        return Decline("a decoder's weights would no longer fit in 16 bits")
    return None


def absorbs_factor(x: Value) -> bool:
    """Whether x * s, for a scalar s, would cost nothing once the rules here have fired."""
    if x.op.name == "add" and isinstance(x.node.inputs[1].op, Constant):
        x = x.node.inputs[0]
    weights = x.node.inputs[1:]
    return isinstance(x.op, Convolution | MatMul) and all(isinstance(w.op, Constant) for w in weights)


@rule(CONV + P.a, exact=False)
def fold_addend_after_conv(conv: Convolution, x: Value, w: Value, b: Const, y: Value, a: Const) -> Outcome:
    """conv(x, w, b) + a = conv(x, w, b + a), for one a per output channel."""
    return _off_channels(a, y) or conv(x, w, b + _vector(a))


@rule(CONV * P.s, exact=False)
def fold_factor_after_conv(conv: Convolution, x: Value, w: Const, b: Const, y: Value, s: Const) -> Outcome:
    """conv(x, w, b) * s = conv(x, w * s, b * s), for one s per output channel."""
    return _off_channels(s, y) or wild_factor(s) or conv(x, w * _vector(s), b * _vector(s))


@rule(P.conv(P.x * P.s, P.w, P.b), exact=False)
def fold_factor_before_conv(conv: Convolution, x: Value, s: Const, w: Const, b: Value) -> Outcome:
    """conv(x * s, w) = conv(x, s * w), for one s per input channel."""
    return _off_channels(s, x) or wild_factor(s) or conv(x, w * _like_filter(s, w, conv.groups), b)


@rule(P.conv(SHIFTED, P.w, P.b), exact=False)
def fold_addend_before_conv(
    conv: Conv, x: Value, a: Const, shifted: Value, w: Const, b: Const, context: Context
) -> Outcome:
    """conv(x + a, w, b) = conv(x, w, b + the sum of a * w), for one a per input channel."""
    if conv.is_padded:
        return Decline("the addend is not added to the zero padding")
    if objection := _off_channels(a, x) or context.objection_to_regrouping(shifted):
        return objection
    return conv(x, w, b + ops.reduce_sum(w * _like_filter(a, w, conv.groups), range(w.rank - 1)))


@rule(P.conv(P.pad(P.x, P.fill), P.w, P.b), shared=True)
def fold_pad_into_conv(conv: Conv, pad: Pad, x: Value, fill: Scalar, w: Value, b: Value) -> Outcome:
    """A border of zeros is more of a convolution's own padding."""
    batch, *spatial, channels = pad.pads
    if fill != 0 or not batch == channels == (0, 0):
        return Decline("it is not a border of zeros around the spatial axes")
    pads = tuple((p + before, q + after) for (p, q), (before, after) in zip(conv.pads, spatial, strict=True))
    return conv.replace(pads=pads)(x, w, b)


@rule(MATMUL * P.s, exact=False)
def fold_factor_after_matmul(
    matmul: MatMul, x: Value, w: Const, y: Value, s: Const, context: Context
) -> Outcome:
    """(x @ w) * s = x @ (w * s), for one s per column."""
    return _off_channels(s, y) or wild_factor(s) or _widens(w, context) or matmul(x, w * _vector(s))


@rule(P.matmul(P.x * P.s, P.w), exact=False)
def fold_factor_before_matmul(matmul: MatMul, x: Value, s: Const, w: Const, context: Context) -> Outcome:
    """(x * s) @ w = x @ (s * w), for one s per row of w."""
    return (
        _off_channels(s, x) or wild_factor(s) or _widens(w, context) or matmul(x, w * ops.reshape(s, [-1, 1]))
    )


@rule(P.matmul(SHIFTED, P.w) + P.b, exact=False)
def fold_addend_before_matmul(
    matmul: MatMul, x: Value, a: Const, shifted: Value, w: Const, b: Const, context: Context
) -> Outcome:
    """(x + a) @ w + b = x @ w + (a @ w + b), for one a per row of w."""
    if objection := _off_channels(a, x) or context.objection_to_regrouping(shifted):
        return objection
    return matmul(x, w) + (ops.reduce_sum(w * ops.reshape(a, [-1, 1]), -2, keepdims=True) + b)


@rule(P.matmul(P.reshape(P.x), P.w), shared=True)
def keep_leading_axes(matmul: MatMul, reshape: Reshape, x: Value, w: Const, context: Context) -> Outcome:
    """reshape(x) @ w = reshape(x @ w), where the reshape leaves the last axis alone."""
    if x.rank < 2 or w.rank > 2 or x.shape[-1] != reshape.shape[-1]:
        return None
    return ops.reshape(x @ w, context.node.output.shape)


RULES = (
    fold_addend_after_conv,
    fold_factor_after_conv,
    fold_addend_before_conv,
    fold_factor_before_conv,
    fold_pad_into_conv,
    fold_factor_after_matmul,
    fold_factor_before_matmul,
    fold_addend_before_matmul,
    keep_leading_axes,
)
