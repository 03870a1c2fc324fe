"""What the PTX instructions that touch only registers compute, for many threads at once."""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from oarlock import lang
from oarlock.backends.cpu.isa import host_isas
from oarlock.lang import boolean, f32, f64, u32, u64
from oarlock.lang.types import SIGNED, UNSIGNED
from tests.lang.harness import build

TYPES = {"pred": boolean, "f16": lang.f16, "bf16": lang.bf16, "f32": f32, "f64": f64} | {
    f"{letter}{8 * size}": dtype
    for letter, dtypes in dict(b=UNSIGNED, u=UNSIGNED, s=SIGNED).items()
    for size, dtype in dtypes.items()
}
ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
TO_INTEGERS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


class Operation(NamedTuple):
    function: Callable
    operands: list  # the dtype that each is read as


def bits_of(x):
    return x.view(UNSIGNED[x.itemsize])


def without_payload(y):
    """Only float64 keeps a NaN's bits. The others get the NaN that is likeliest to overflow as an integer."""
    if y.itemsize < 8 and (is_nan := y != y).any():
        bits_of(y)[is_nan] = np.iinfo(SIGNED[y.itemsize]).max
    return y


def widened(x):
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}")


def high_product(a, b):
    return (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)


def shift(direction, x, count):
    return direction(x, np.minimum(count, 8 * x.itemsize).astype(x.dtype))


def field(x, start, length):
    """Bits past the top repeat the last one, if `x` is signed."""
    spare = 8 * x.itemsize - np.minimum(start + length, 8 * x.itemsize)
    return shift(operator.rshift, shift(operator.lshift, x, spare), spare + start)


def with_field(part, whole, start, length):
    mask = shift(operator.lshift, shift(operator.lshift, np.ones(1, whole.dtype), length) - 1, start)
    return whole & ~mask | shift(operator.lshift, part, start) & mask


def permuted_bytes(low, high, choices):
    """Each nibble chooses one of the eight bytes or, with its top bit set, that byte's sign."""
    both, result = widened(high) << 32 | low, 0
    for place in range(4):
        choice = choices >> 4 * place
        byte = (both >> 8 * (choice & 7)).astype(u32) & 255
        result = result | np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def leading_zeros(x):
    for step in 1, 2, 4, 8, 16, 32:
        x = x | x >> step
    return np.bitwise_count(~x).astype(u32)


def extreme(choose, of_zeros, a, b):
    """-0 is less than +0."""
    return np.where(a == b, of_zeros(bits_of(a), bits_of(b)).view(a.dtype), choose(a, b))


@cache
def fma_loop(dtype):
    """NumPy has no fused multiply-add. This one takes three rows, and leaves its result in the last."""

    def body(rows, count):
        with lang.loop(count) as i:
            rows[2 * count + i] = lang.fma(rows[i], rows[count + i], rows[2 * count + i])

    return build(body, host_isas()[0], np.empty(0, dtype), 0)


def fma(a, b, c):
    rows = np.empty((3, max(len(a), len(b), len(c))), a.dtype)
    rows[0], rows[1], rows[2] = a, b, c
    fma_loop(a.dtype)(rows, rows.shape[1])
    return rows[2]


def compare(relation, a, b):
    """Of floats, only the relations that end in u hold where there is a NaN."""
    is_unordered = (a != a) | (b != b)
    if relation in ("nan", "num"):
        return is_unordered == (relation == "nan")
    return np.where(is_unordered, relation[2:] == "u", ORDERS[relation[:2]](a, b))


def convert(rounding, dtype, x):
    if rounding in TO_INTEGERS:
        x = TO_INTEGERS[rounding](x)
    if dtype.kind not in "iu":
        return without_payload(x.astype(dtype))
    if x.dtype.kind in "iu":
        return x.astype(dtype)
    y, limits = x.astype(dtype), np.iinfo(dtype)
    y[x >= float(limits.max + 1)], y[x <= limits.min] = limits.max, limits.min
    bits_of(y)[x != x] = 1 << limits.bits - 1 if 8 in (x.itemsize, y.itemsize) else 0
    return y


def convert_pair(dtype, high, low):
    high, low = (widened(bits_of(convert("rn", dtype, x))) for x in (high, low))
    return high << 16 | low


#: A function, and its operands: "t" has the instruction's type, "n" is a count of bits, "p" is a predicate.
ON_BITS = {
    "mov": (lambda x: x, "t"),
    "selp": (lambda a, b, first: np.where(first, a, b), "ttp"),
    "copysign": (lambda sign, x: np.copysign(x, sign), "tt"),
}
ON_INTEGERS = {
    "add": (operator.add, "tt"),
    "sub": (operator.sub, "tt"),
    "mul.lo": (operator.mul, "tt"),
    "mul.hi": (high_product, "tt"),
    "mul.wide": (lambda a, b: widened(a) * b, "tt"),
    "mad.lo": (lambda a, b, c: a * b + c, "ttt"),
    "div": (lambda a, b: (a - np.fmod(a, b)) // b, "tt"),
    "rem": (np.fmod, "tt"),
    "neg": (operator.neg, "t"),
    "abs": (abs, "t"),
    "min": (np.minimum, "tt"),
    "max": (np.maximum, "tt"),
    "and": (operator.and_, "tt"),
    "or": (operator.or_, "tt"),
    "xor": (operator.xor, "tt"),
    "not": (operator.invert, "t"),
    "shl": (partial(shift, operator.lshift), "tn"),
    "shr": (partial(shift, operator.rshift), "tn"),
    "shf.l.wrap": (lambda low, high, n: ((high.astype(u64) << 32 | low) << n % 32 >> 32).astype(u32), "ttn"),
    "bfe": (field, "tnn"),
    "bfi": (with_field, "ttnn"),
    "prmt": (permuted_bytes, "ttt"),
    "clz": (leading_zeros, "t"),
    "popc": (lambda x: np.bitwise_count(x).astype(u32), "t"),
}
#: Those that approximate, flush denormals or leave their rounding to the assembler are absent on purpose.
ON_FLOATS = {
    "add.rn": (operator.add, "tt"),
    "sub.rn": (operator.sub, "tt"),
    "mul.rn": (operator.mul, "tt"),
    "div.rn": (operator.truediv, "tt"),
    "fma.rn": (fma, "ttt"),
    "rcp.rn": (np.reciprocal, "t"),
    "sqrt.rn": (np.sqrt, "t"),
    "neg": (operator.neg, "t"),
    "abs": (abs, "t"),
    "min": (partial(extreme, np.fmin, operator.or_), "tt"),
    "max": (partial(extreme, np.fmax, operator.and_), "tt"),
    "min.NaN": (partial(extreme, np.minimum, operator.or_), "tt"),
    "max.NaN": (partial(extreme, np.maximum, operator.and_), "tt"),
}


@cache
def operation(opcode):
    name, _, kind = opcode.rpartition(".")
    dtype = TYPES[kind]
    is_float, kinds = dtype.kind not in "iub", dict(t=dtype, n=u32, p=boolean)
    match name.split("."):
        case ["setp", relation]:
            return Operation(partial(compare, relation) if is_float else ORDERS[relation], [dtype] * 2)
        case ["cvt", "rn", "f16x2" | "bf16x2" as pair]:
            return Operation(partial(convert_pair, TYPES[pair[:-2]]), [dtype] * 2)
        case ["cvt", result]:
            return Operation(partial(convert, "", TYPES[result]), [dtype])
        case ["cvt", "rn" | "rni" | "rzi" | "rmi" | "rpi" as rounding, result]:
            return Operation(partial(convert, rounding, TYPES[result]), [dtype])
    known = ON_BITS | (ON_FLOATS if is_float else ON_INTEGERS)
    assert name in known, f"the simulator does not know {opcode}"
    function, operands = known[name]
    exact = function if name in ON_BITS or not is_float else lambda *xs: without_payload(function(*xs))
    return Operation(exact, [kinds[letter] for letter in operands])
