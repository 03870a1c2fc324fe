"""The builder's methods that work on one element at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from oarlock import ops
from oarlock.frontends.builder.calls import require_held, signed, signing
from oarlock.ir import BOOL, DTypeLike, Value, as_dtype, require
from oarlock.ops import Operand
from oarlock.ops.conventions.arithmetic import aligned, rounding


class Unary:
    """A method of one tensor."""

    def __init__(self, function: Callable[[Value], Value]) -> None:
        self.function = function

    def __set_name__(self, owner: type, name: str) -> None:
        self.method: Callable[[Value], Value] = signed(name, self._apply)

    def __call__(self, x: Value) -> Value:
        return self.method(x)

    def _apply(self, x: Value) -> Value:
        return self.function(x)


class Binary:
    """A method of two tensors, or of a tensor and a number."""

    def __init__(self, function: Callable[[Value, Value], Value], computes: bool = True) -> None:
        self.function = function
        self.computes = computes  # as opposed to comparing or selecting

    def __set_name__(self, owner: type, name: str) -> None:
        self.method: Callable[[Operand, Operand, int], Value] = signed(name, self._apply)

    def __call__(self, x: Operand, y: Operand, axis: int = -1) -> Value:
        """The operand of lower rank starts at `axis` of the other. With -1 they broadcast as in NumPy."""
        return self.method(x, y, axis)

    def _apply(self, x: Operand, y: Operand, axis: int) -> Value:
        def placed(*operands: Operand) -> Value:
            a, b = ops.as_values(*operands)
            return self.function(*aligned(a, b, axis))

        if not isinstance(x, Value) and not isinstance(y, Value):
            x, y = (x, *ops.as_values(y)) if isinstance(y, np.ndarray) else (*ops.as_values(x), y)
        return ops.with_numbers(placed, x, y, computes=self.computes)


@signing
class ElementwiseMethods:
    abs = Unary(ops.absolute)
    acos = Unary(ops.acos)
    acosh = Unary(ops.acosh)
    asin = Unary(ops.asin)
    asinh = Unary(ops.asinh)
    atan = Unary(ops.atan)
    atanh = Unary(ops.atanh)
    bitwise_not = Unary(ops.bitwise_not)
    cbrt = Unary(ops.cbrt)
    ceil = Unary(rounding(ops.ceil))
    clz = Unary(ops.clz)
    cos = Unary(ops.cos)
    cosh = Unary(ops.cosh)
    erf = Unary(ops.erf)
    exp = Unary(ops.exp)
    floor = Unary(rounding(ops.floor))
    gelu = Unary(ops.gelu)
    identity = Unary(lambda x: x)
    is_finite = Unary(ops.is_finite)
    is_inf = Unary(ops.is_inf)
    is_nan = Unary(ops.is_nan)
    log = Unary(ops.log)
    log2 = Unary(ops.log2)
    log10 = Unary(ops.log10)
    logical_not = Unary(ops.logical_not)
    negative = Unary(ops.negative)
    popc = Unary(ops.popcount)
    reciprocal = Unary(ops.reciprocal)
    relu = Unary(ops.relu)
    round = Unary(rounding(ops.rint))
    rsqrt = Unary(ops.rsqrt)
    sigmoid = Unary(ops.sigmoid)
    sign = Unary(ops.sign)
    sin = Unary(ops.sin)
    sinh = Unary(ops.sinh)
    sqrt = Unary(ops.sqrt)
    tan = Unary(ops.tan)
    tanh = Unary(ops.tanh)
    trunc = Unary(rounding(ops.trunc))

    add = Binary(ops.add)
    elementwise_add = Binary(ops.add)
    subtract = Binary(ops.subtract)
    multiply = Binary(ops.multiply)
    elementwise_mul = Binary(ops.multiply)
    divide = Binary(ops.divide)
    floor_divide = Binary(ops.floor_divide)
    mod = Binary(ops.mod)
    remainder = Binary(ops.mod)
    max = Binary(ops.maximum, computes=False)
    min = Binary(ops.minimum, computes=False)
    pow = Binary(ops.power)
    atan2 = Binary(ops.atan2)
    logical_and = Binary(ops.logical_and)
    logical_or = Binary(ops.logical_or)
    logical_xor = Binary(ops.logical_xor)
    bitwise_and = Binary(ops.bitwise_and)
    bitwise_or = Binary(ops.bitwise_or)
    bitwise_xor = Binary(ops.bitwise_xor)
    left_shift = Binary(ops.left_shift)
    right_shift = Binary(ops.right_shift)
    logical_right_shift = Binary(ops.logical_right_shift)
    equal = Binary(ops.equal, computes=False)
    not_equal = Binary(ops.not_equal, computes=False)
    greater_than = Binary(ops.greater, computes=False)
    greater_equal = Binary(ops.greater_equal, computes=False)
    less_than = Binary(ops.less, computes=False)
    less_equal = Binary(ops.less_equal, computes=False)

    def select(self, condition: Value, true_value: Operand, false_value: Operand) -> Value:
        chosen = ops.where(condition, true_value, false_value)
        require_held(chosen.dtype, true_value, false_value)
        return chosen

    def clip(self, x: Value, min: Operand, max: Operand) -> Value:
        return ops.with_numbers(ops.clip, x, min, max, computes=False)

    def relu6(self, a: Value, threshold: float = 6) -> Value:
        return self.clip(a, 0, threshold)

    def scale(self, x: Value, scale: float = 1, bias: float = 0, bias_after_scale: bool = True) -> Value:
        """x * scale + bias, or (x + bias) * scale."""
        shifted = x if bias_after_scale or bias == 0 else x + bias
        scaled = shifted if scale == 1 else shifted * scale
        return scaled + bias if bias_after_scale and bias != 0 else scaled

    def sum(self, inputs: Sequence[Value]) -> Value:
        require(len(inputs) > 0, "it needs at least one tensor")
        return sum(inputs[1:], inputs[0])

    def isclose(
        self, x: Value, y: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Value:
        """|x - y| <= atol + rtol * |y|."""
        return ops.isclose(x, y, rtol, atol, equal_nan)

    def dropout_infer(
        self, x: Value, dropout_prob: float = 0.5, dropout_implementation: str = "downgrade_in_infer"
    ) -> Value:
        """x * (1 - dropout_prob), or x itself for "upscale_in_train"."""
        mode = dropout_implementation
        require(
            mode in ("downgrade_in_infer", "upscale_in_train"), f"dropout_implementation={mode!r} is unknown"
        )
        return x if mode == "upscale_in_train" else x * (1 - dropout_prob)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        """Floats round to nearest even. To integers they truncate and saturate, and NaN becomes 0."""
        return ops.cast(x, dtype)

    def bitcast_convert(self, x: Value, dtype: DTypeLike) -> Value:
        """The same bits as `dtype`. A narrower one adds a last axis, low bits first; a wider joins it."""
        old, new = x.dtype.itemsize, as_dtype(dtype).itemsize
        if old == new:
            return ops.bitcast(x, dtype)
        require(BOOL not in (x.dtype, as_dtype(dtype)), "bool has no bits to reinterpret", "use cast")
        bits, narrow, wide = ops.bitcast(x, f"u{old}"), min(old, new), max(old, new)
        shifts = ops.arange(0, 8 * wide, 8 * narrow, f"u{wide}")
        if new < old:
            return ops.bitcast(ops.cast(ops.expand_dims(bits, -1) >> shifts, f"u{new}"), dtype)
        require(x.shape[-1:] == (new // old,), f"the last axis of {x.type} must have size {new // old}")
        return ops.bitcast(ops.reduce_sum(ops.cast(bits, f"u{new}") << shifts, -1), dtype)

    def relu_grad(self, dout: Value, x: Value) -> Value:
        """The cotangent of relu's input. `x` may be that input or the output."""
        return ops.where(x > 0, dout, 0)

    def elementwise_add_grad(self, dout: Value, x: Value, y: Value, axis: int = -1) -> list[Value]:
        """The cotangents of both operands of `add`."""
        placed = aligned(x, y, axis)
        return [
            ops.reshape(ops.sum_to(dout, at.shape), v.shape) for v, at in zip((x, y), placed, strict=True)
        ]
