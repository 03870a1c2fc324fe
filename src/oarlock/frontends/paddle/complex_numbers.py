"""Ordinary ops on complex tensors, each in terms of the same op on real ones."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from oarlock import ops
from oarlock.frontends.paddle.program import PIR_PREFIX, Operation
from oarlock.frontends.paddle.registry import listed_name, spelling_of
from oarlock.ir import BOOL, F32, F64, Value, is_float
from oarlock.ops import Complex

Slots: TypeAlias = Mapping[str, Any]

#: The dtype of the parts, by PIR's name or the legacy code.
_PARTS = {"complex64": F32, "complex128": F64, 23: F32, 24: F64}
_BOOLS = "bool", 0
_DTYPE_ATTRIBUTES = "dtype", "out_dtype"
#: The attributes that hold a real number, or the two parts of a complex one.
_NUMBERS = "bias", "pad_value", "value", "str_value"

_LINEAR = """
    add add_n assign cast concat diagonal elementwise_add elementwise_sub expand expand_v2 fill_any_like
    fill_constant flatten flatten_contiguous_range flip frame full full_like full_with_tensor gather
    index_select mean overlap_add pad pad3d reduce_mean reduce_sum reshape reshape2 roll scale set_value
    set_value_with_tensor slice split split_with_num squeeze squeeze2 stack strided_slice subtract sum tile
    transpose transpose2 unbind unsqueeze unsqueeze2 unstack where
""".split()
_PRODUCTS = "bmm", "einsum", "elementwise_mul", "matmul", "matmul_v2", "multiply"
_QUOTIENTS = "divide", "elementwise_div"


def _absolute(z: Complex) -> Value:
    a, b = (ops.cast(part, F64) for part in z.parts)
    return ops.cast(ops.sqrt(a * a + b * b), z.real.dtype)


def _exponential(z: Complex) -> Complex:
    return Complex(ops.cos(z.parts[1]), ops.sin(z.parts[1])).map(lambda part: part * ops.exp(z.real))


def _reciprocal(z: Complex) -> Complex:
    length = _absolute(z)
    return z.conjugate().map(lambda part: part / length / length)


_FUNCTIONS: dict[str, Callable[[Complex], Any]] = {
    "abs": _absolute,
    "exp": _exponential,
    "reciprocal": _reciprocal,
}


def _leaves(contents: Any) -> list[Any]:
    return [leaf for item in contents for leaf in _leaves(item)] if isinstance(contents, list) else [contents]


def _changed(contents: Any, change: Callable[[Any], Any]) -> Any:
    return [_changed(item, change) for item in contents] if isinstance(contents, list) else change(contents)


def _paired(real: Any, imaginary: Any) -> Any:
    if isinstance(real, list):
        return list(map(_paired, real, imaginary))
    return Complex(real, imaginary) if isinstance(real, Value) and is_float(real.dtype) else real


def _on_reals(op: Operation, slots: Slots, change: Callable[[Any], Any]) -> dict[str, Any]:
    return spelling_of(op.type).results({slot: _changed(x, change) for slot, x in slots.items()}, op.attrs)


def _real(x: Any) -> Any:
    return x.real if isinstance(x, Complex) else x


def _part(op: Operation, index: int) -> Operation:
    """The op with the real or the imaginary part of each number that it adds or stores."""

    def part(number: Any) -> Any:
        return number[index] if isinstance(number, list) else 0 if index else number

    attrs = {name: part(number) if name in _NUMBERS else number for name, number in op.attrs.items()}
    return replace(op, attrs=attrs | {"values": list(map(part, op.attrs.get("values", ())))})


def _linear(op: Operation, slots: Slots, is_scaling: bool) -> dict[str, Any]:
    """A real operand is a complex one, unless it `is_scaling`."""

    def imaginary(x: Any) -> Any:
        if isinstance(x, Complex):
            return x.parts[1]
        return x if is_scaling or not (isinstance(x, Value) and is_float(x.dtype)) else ops.full_like(x, 0)

    real, other = _on_reals(_part(op, 0), slots, _real), _on_reals(_part(op, 1), slots, imaginary)
    return {slot: _paired(y, other[slot]) for slot, y in real.items()}


def apply(op: Operation, slots: Slots) -> dict[str, Any] | None:
    """The op's output slots. None if it has nothing to do with complex numbers, or its mapper must decide."""
    name, operands = listed_name(op.type).removeprefix(PIR_PREFIX), _leaves(list(slots.values()))
    dtypes = {key: _PARTS[code] for key in _DTYPE_ATTRIBUTES if (code := op.attrs.get(key)) in [*_PARTS]}
    if not dtypes and not any(isinstance(x, Complex) for x in operands):
        return None
    op, result = replace(op, attrs={**op.attrs, **dtypes}), spelling_of(op.type).outputs[0]
    if name == "cast" and any(op.attrs.get(key) in _BOOLS for key in _DTYPE_ATTRIBUTES):
        return {result: ops.cast(_absolute(*operands), BOOL)}
    if name in ("shape", "shape64") or (name == "cast" and not dtypes):
        return _on_reals(op, slots, _real)
    if name == "cast" and not isinstance(operands[0], Complex):
        return {result: Complex(_on_reals(op, slots, _real)[result])}
    if name in _LINEAR:
        return _linear(op, slots, is_scaling=name == "scale")
    if name in _FUNCTIONS:
        return {result: _FUNCTIONS[name](*operands)}
    if name not in (*_PRODUCTS, *_QUOTIENTS) or len(operands) != 2:
        return None

    def product(*factors: Value) -> Any:
        given = iter(factors)
        return _on_reals(op, slots, lambda _: next(given))[result]

    a, b = (x if isinstance(x, Complex) else Complex(x) for x in operands)
    return {result: a.times(b, product) if name in _PRODUCTS else a.times(_reciprocal(b), ops.multiply)}
