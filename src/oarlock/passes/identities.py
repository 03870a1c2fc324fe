"""Rules that give pointwise ops their plainest form, on the fewest elements."""

import numpy as np

from oarlock import ops
from oarlock.ir import BOOL, Constant, Shape, Value, is_float, is_integer, value_range
from oarlock.ops import Broadcast, Cast, Pointwise, Repeat, Reshape
from oarlock.passes.movement import with_rank
from oarlock.passes.patterns import COMMUTATIVE, Const, P, Scalar, Values, array_of
from oarlock.passes.rules import Context, Decline, Outcome, rule

_TAKES_EPILOGUE = Pointwise | ops.Convolution | ops.MatMul | ops.IntegerLayer
_MOST_SPREAD = 4096  # elements to which a constant may grow so as to pass a reshape


def _spread(x: Value, shape: Shape) -> Value:
    """`x` broadcast to `shape`, whose other sizes guards have made equal to its own."""
    fits = [size == 1 for size in x.shape] == [size == 1 for size in shape]
    return x if fits else ops.broadcast_to(x, shape)


def _unspread(x: Value) -> Value:
    """The least tensor that broadcasts to `x`, as far as that shows without reading it."""
    if isinstance(x.op, Broadcast):
        return x.node.inputs[0]
    if isinstance(x.op, Constant) and x.rank and (array := x.op.array).size:
        least = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if least.size == 1:
            return ops.constant(least.reshape(()))
        if least.size < array.size:
            return ops.constant(least)
    return x


@rule(P.f(*P.operands))
def broadcast_last(f: Pointwise, operands: Values, context: Context) -> Outcome:
    """f(broadcast(x), y) = broadcast(f(x, y)), where the last broadcast is mostly idle."""
    least = tuple(map(_unspread, operands))
    return _spread(f(*least), context.node.output.shape) if least != operands else None


@rule(P.f(*P.operands))
def repeat_last(f: Pointwise, operands: Values, context: Context) -> Outcome:
    """f(repeat(x), g) = repeat(f(x, g)), where g is the same along the repeated axes."""
    rank = context.node.output.rank
    repeat = next((x.op for x in operands if isinstance(x.op, Repeat) and x.rank == rank), None)
    if repeat is None:
        return None
    for x in operands:
        axes = zip(x.shape[::-1], repeat.factors[::-1], strict=False)
        if x.op != repeat and any(size != 1 != factor for size, factor in axes):
            return Decline(f"{x.type} varies along a repeated axis")
    return repeat(f(*(x.node.inputs[0] if x.op == repeat else x for x in operands)))


@rule(P.f(*P.operands))
def reshape_last(f: Pointwise, operands: Values, context: Context) -> Outcome:
    """f(reshape(x), c) = reshape(f(x, c')), which lets f join the kernel that makes x."""
    shape = context.node.output.shape
    variables = [x for x in operands if not isinstance(x.op, Constant)]
    if not all(isinstance(x.op, Reshape) and x.shape == shape for x in variables):
        return None
    if len(shapes := {x.node.inputs[0].shape for x in variables}) != 1:
        return None
    if not any(isinstance(x.node.inputs[0].op, _TAKES_EPILOGUE) for x in variables):
        return None
    (before,) = shapes
    moved = [x.node.inputs[0] if x in variables else _before_reshape(x, before, shape) for x in operands]
    if None in moved:
        return Decline("a constant operand would have to grow")
    return ops.reshape(f(*(x for x in moved if x is not None)), shape)


def _before_reshape(c: Value, before: Shape, after: Shape) -> Value | None:
    """The constant that is to a tensor of shape `before` what `c` is to its reshape."""
    if not c.rank:
        return c
    c = with_rank(c, len(after))
    runs = [(old, new) for old, new in ops.matching_axes(before, after) if any(c.shape[a] != 1 for a in new)]
    old_shape = [size if any(a in old for old, _ in runs) else 1 for a, size in enumerate(before)]
    new_shape = [size if any(a in new for _, new in runs) else 1 for a, size in enumerate(after)]
    if not all(isinstance(size, int) for size in old_shape + new_shape):
        return None
    if tuple(new_shape) != c.shape and np.prod(ops.numbers(new_shape)) > _MOST_SPREAD:
        return None
    return ops.reshape(ops.broadcast_to(c, new_shape), old_shape)


@rule(
    P.x + P.c,
    P.x * P.c,
    P.x / P.c,
    P.floor_divide(P.x, P.c),
    P.power(P.x, P.c),
    P.maximum(P.x, P.c),
    P.minimum(P.x, P.c),
)
def drop_neutral_operand(x: Value, c: Const, context: Context) -> Outcome:
    """x + -0 = x * 1 = x / 1 = x ** 1 = max(x, -inf) = min(x, inf) = x, and x // 1 = x for integers."""
    name, array = context.node.op.name, array_of(c)
    low, high = value_range(x.dtype)
    if not (array == {"add": 0, "maximum": low, "minimum": high}.get(name, 1)).all():
        return None
    if is_float(x.dtype) and (name == "floor_divide" or (name == "add" and not np.signbit(array).all())):
        return None
    return _spread(x, context.node.output.shape)


@rule(P.x + P.c, exact=False)
def drop_added_zero(x: Value, c: Const, context: Context) -> Outcome:
    """x + 0 = x, though -0 + 0 is +0."""
    return None if array_of(c).any() else _spread(x, context.node.output.shape)


@rule(P.f(P.c, P.x))
def put_constant_last(f: ops.Elementwise, c: Const, x: Value) -> Outcome:
    """c + x = x + c, and likewise for the other functions that commute."""
    return f(x, c) if f.function in COMMUTATIVE and not isinstance(x.op, Constant) else None


@rule(P.x - P.c)
def subtract_by_adding(x: Value, c: Const) -> Outcome:
    """x - c = x + -c."""
    return x + -c


@rule(P.power(P.x, P.exponent))
def square_by_multiplying(x: Value, exponent: Scalar) -> Outcome:
    """x ** 2 = x * x."""
    return x * x if exponent == 2 else None


@rule(P.negative(P.negative(P.x)), P.bitwise_not(P.bitwise_not(P.x)), shared=True)
def drop_double_negation(x: Value) -> Outcome:
    """-(-x) = ~(~x) = x."""
    return x


@rule(P.where(P.condition, P.a, P.b))
def decide_where(where: ops.Where, condition: Const, a: Value, b: Value, context: Context) -> Outcome:
    """where(true, a, b) = a, and where(false, a, b) = b."""
    chosen = a if array_of(condition).all() else None if array_of(condition).any() else b
    return None if chosen is None else _spread(chosen, context.node.output.shape)


@rule(P.outer(P.inner(P.x)), shared=True)
def merge_casts(outer: Cast, inner: Cast, x: Value) -> Outcome:
    """cast(cast(x, wider), t) = cast(x, t)."""
    source, middle = x.dtype, inner.dtype
    # Through a float an integer saturates where it would have wrapped, so the kind must stay.
    same_kind = source == BOOL or is_integer(source) == is_integer(middle)
    if not (same_kind and np.can_cast(source, middle)):
        return Decline(f"{middle} is not a wider form of {source}")
    return ops.cast(x, outer.dtype)


RULES = (
    broadcast_last,
    repeat_last,
    drop_neutral_operand,
    drop_added_zero,
    put_constant_last,
    subtract_by_adding,
    square_by_multiplying,
    drop_double_negation,
    decide_where,
    merge_casts,
)
