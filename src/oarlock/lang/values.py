"""Scalars and vectors in registers, with Python's operators and NumPy's meaning."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from oarlock.lang.emitter import current
from oarlock.lang.types import (
    HALVES,
    UNSIGNED,
    DType,
    Scalar,
    boolean,
    f64,
    i64,
    literal,
    mangle,
    represent,
    spell,
)


def _operators(name: str) -> tuple[Callable[[Val, Operand], Val], Callable[[Val, Operand], Val]]:
    """A method that applies the function `name` of this module, and its reflection."""

    def forward(a: Val, b: Operand) -> Val:
        return _BINARY[name](*unify(a, b)) if isinstance(b, _OPERANDS) else NotImplemented

    def reflected(a: Val, b: Operand) -> Val:
        return _BINARY[name](*unify(b, a))

    return forward, reflected


class Val:
    """`lanes` elements of one dtype: an SSA value, or a constant that is the same in every lane."""

    __slots__ = ("addend", "base", "constant", "depth", "dtype", "lanes", "name", "typed")
    __array_ufunc__ = None  # NumPy scalars defer to our reflected operators

    def __init__(self, name: str, depth: int, dtype: DType, lanes: int = 1) -> None:
        self.name, self.depth, self.dtype, self.lanes = name, depth, dtype, lanes
        self.typed = f"{spell(dtype, lanes)} {name}"  # as an operand
        self.constant: Any = None
        self.base: Val | None = None  # if set, this integer is base + addend
        self.addend = 0

    @property
    def spelling(self) -> str:
        return spell(self.dtype, self.lanes)

    def renamed(self, name: str, depth: int) -> Val:
        return Val(name, depth, self.dtype, self.lanes)

    def like(self, value: Operand) -> Val:
        """`value` with this one's dtype and lanes."""
        return as_val(value, self.dtype, self.lanes)

    def __repr__(self) -> str:
        return f"Val({self.name}: {self.dtype} x {self.lanes})"

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time: use when(), where(), & and |")

    __hash__ = object.__hash__
    __add__, __radd__ = _operators("+")
    __sub__, __rsub__ = _operators("-")
    __mul__, __rmul__ = _operators("*")
    __truediv__, __rtruediv__ = _operators("/")
    __floordiv__, __rfloordiv__ = _operators("//")
    __mod__, __rmod__ = _operators("%")
    __and__, __rand__ = _operators("&")
    __or__, __ror__ = _operators("|")
    __xor__, __rxor__ = _operators("^")
    __lshift__, __rlshift__ = _operators("<<")
    __rshift__, __rrshift__ = _operators(">>")
    __lt__, __gt__ = _operators("<")
    __le__, __ge__ = _operators("<=")

    def __eq__(self, other: Operand) -> Val:  # type: ignore[override]
        return _compare("==", *unify(self, other))

    def __ne__(self, other: Operand) -> Val:  # type: ignore[override]
        return _compare("!=", *unify(self, other))

    def __neg__(self) -> Val:
        if self.dtype.kind == "f":
            return pure(f"fneg {self.typed}", self.dtype, self.lanes, self)
        return 0 - self

    def __invert__(self) -> Val:
        return self ^ self.like(-1)

    def __abs__(self) -> Val:
        if self.dtype.kind == "f":
            return overloaded("fabs", self)
        return overloaded("smax", self, -self) if self.dtype.kind == "i" else self


Operand: TypeAlias = Val | Scalar
Index: TypeAlias = int | Val
_OPERANDS = (Val, int, float, np.generic)
_depth = operator.attrgetter("depth")


def const(value: Scalar, dtype: DTypeLike, lanes: int = 1) -> Val:
    """`value` in every lane."""
    if type(value) is int and dtype is i64:  # as most are
        return _constant("", value, i64, lanes)
    return _constant(repr(value), value, np.dtype(dtype), lanes)  # repr tells -0.0 from 0.0


@lru_cache(maxsize=4096)
def _constant(_: str, value: Scalar, dtype: DType, lanes: int) -> Val:
    value = represent(value, dtype)
    text = literal(value, dtype)
    result = Val(f"splat ({spell(dtype)} {text})" if lanes > 1 else text, 0, dtype, lanes)
    result.constant = value
    return result


def pure(instruction: str, dtype: DType, lanes: int, *operands: Val) -> Val:
    """The result of an instruction that cannot trap. Scalar integer work leaves loops."""
    depth = max([0, *map(_depth, operands)]) if lanes == 1 and dtype.kind != "f" else None
    return Val(*current().pure(instruction, depth), dtype, lanes)


def overloaded(name: str, *operands: Val, flag: str = "") -> Val:
    """The pure intrinsic llvm.`name`, whose operands and result have one type."""
    first = operands[0]
    symbol, result = f"@llvm.{name}.{mangle(first.dtype, first.lanes)}", first.spelling
    declarations = current().declarations
    if symbol not in declarations:
        types = [result] * len(operands) + ["i1"] * bool(flag)
        declarations[symbol] = f"declare {result} {symbol}({', '.join(types)})"
    arguments = ", ".join([operand.typed for operand in operands]) + (flag and f", i1 {flag}")
    return pure(f"call {result} {symbol}({arguments})", first.dtype, first.lanes, *operands)


def binary(opcode: str, a: Val, b: Val) -> Val:
    if a.dtype in HALVES:
        raise TypeError(f"{a.dtype} is a storage type: cast it to float32 for arithmetic")
    return pure(f"{opcode} {a.typed}, {b.name}", a.dtype, a.lanes, a, b)


def unary(opcode: str, x: Val, dtype: DType) -> Val:
    """One of LLVM's conversions, lane by lane."""
    return pure(f"{opcode} {x.typed} to {spell(dtype, x.lanes)}", dtype, x.lanes, x)


def splat(x: Val, lanes: int) -> Val:
    """The scalar `x` in every lane."""
    if x.lanes == lanes:
        return x
    assert x.lanes == 1, f"{x} does not have {lanes} lanes"
    if x.constant is not None:
        return const(x.constant, x.dtype, lanes)
    vector = spell(x.dtype, lanes)
    first = pure(f"insertelement {vector} poison, {x.typed}, i32 0", x.dtype, lanes)
    shuffle = f"shufflevector {first.typed}, {vector} poison, <{lanes} x i32> zeroinitializer"
    return pure(shuffle, x.dtype, lanes)


def convert(x: Val, dtype: DType) -> Val:
    """`x` in another dtype, where one instruction is exact or rounds; `cast` does the rest."""
    source = x.dtype
    if source == dtype:
        return x
    if source in HALVES or dtype in HALVES or (source.kind == "f" and dtype.kind in "iu"):
        raise TypeError(f"{x} does not convert to {dtype} implicitly: use cast")
    if x.constant is not None:
        return const(x.constant, dtype, x.lanes)
    if dtype.kind == "b":
        return x != 0
    if source.kind == "f":
        return unary("fpext" if dtype == f64 else "fptrunc", x, dtype)
    if dtype.kind == "f":
        return unary("sitofp" if source.kind == "i" else "uitofp", x, dtype)
    if source.kind == "b" or source.itemsize < dtype.itemsize:
        return unary("sext" if source.kind == "i" else "zext", x, dtype)
    if source.itemsize > dtype.itemsize:
        return unary("trunc", x, dtype)
    return Val(x.name, x.depth, dtype, x.lanes)


def as_val(x: Operand, dtype: DTypeLike | None = None, lanes: int | None = None) -> Val:
    """`x` as a Val. With no dtype, a Python int is an int64 and a float a float64."""
    if not isinstance(x, Val):
        return const(x, np.asarray(x).dtype if dtype is None else dtype, lanes or 1)
    if dtype is not None:
        x = convert(x, np.dtype(dtype))
    return splat(x, lanes or x.lanes)


def unify(*operands: Operand) -> list[Val]:
    """The operands in their common dtype and lanes. Python scalars take the others' dtype."""
    if len(operands) == 2:  # nearly all calls end here
        a, b = operands
        if type(a) is int and type(b) is Val and b.dtype is i64:
            return [_constant("", a, i64, b.lanes), b]
        if type(a) is Val:
            if type(b) is int and a.dtype is i64:
                return [a, _constant("", b, i64, a.lanes)]
            if type(b) is Val and a.dtype is b.dtype and a.lanes == b.lanes:
                return [a, b]
    vals = [x for x in operands if isinstance(x, Val)] or [as_val(x) for x in operands]
    dtype, lanes = vals[0].dtype, vals[0].lanes
    if len(vals) == len(operands) and all(x.dtype is dtype and x.lanes == lanes for x in vals):
        return vals
    for x in vals[1:]:
        lanes = max(lanes, x.lanes)
        if x.dtype is not dtype:
            dtype = np.promote_types(dtype, x.dtype)
    if dtype.kind in "iub" and len(vals) < len(operands):
        if any(isinstance(x, float | np.floating) for x in operands):
            dtype = f64
        elif dtype.kind == "b" and any(type(x) is int for x in operands):
            dtype = i64
    return [
        splat(convert(x, dtype), lanes) if isinstance(x, Val) else const(x, dtype, lanes) for x in operands
    ]


def select(condition: Val, a: Operand, b: Operand) -> Val:
    """`a` in the lanes where `condition` holds, else `b`."""
    a, b = unify(a, b)
    lanes = max(condition.lanes, a.lanes)
    condition, a, b = convert(condition, boolean), splat(a, lanes), splat(b, lanes)
    if condition.constant is not None:
        return a if condition.constant else b
    if a.name == b.name:
        return a
    return pure(f"select {condition.typed}, {a.typed}, {b.typed}", a.dtype, lanes, condition, a, b)


def split_addend(x: Val) -> tuple[Val | None, int]:
    """An integer as its run-time part, if any, and its constant part."""
    if x.constant is not None:
        return None, x.constant
    return (x, 0) if x.base is None else (x.base, x.addend)


def _with_addend(base: Val | None, addend: int, like: Val) -> Val:
    """base + addend. The constant stays outermost, so that it ends in an address displacement."""
    offset = const(addend, like.dtype, like.lanes)
    if base is None or offset.constant == 0:
        return offset if base is None else base
    total = binary("add", base, offset)
    total.base, total.addend = base, offset.constant
    return total


def _add(a: Val, b: Val) -> Val:
    if a.dtype.kind not in "iu":
        return a | b if a.dtype.kind == "b" else binary("fadd", a, b)
    (x, m), (y, n) = split_addend(a), split_addend(b)
    return _with_addend(y if x is None else x if y is None else binary("add", x, y), m + n, a)


def _subtract(a: Val, b: Val) -> Val:
    if a.dtype.kind not in "iu":
        return a ^ b if a.dtype.kind == "b" else binary("fsub", a, b)
    (x, m), (y, n) = split_addend(a), split_addend(b)
    if y is not None:
        x = a.like(0) if x is None else x
        x = None if x.name == y.name else binary("sub", x, y)
    return _with_addend(x, m - n, a)


def _multiply(a: Val, b: Val) -> Val:
    if a.dtype.kind not in "iu":
        return a & b if a.dtype.kind == "b" else binary("fmul", a, b)
    if b.constant is None:
        if a.constant is None:
            return binary("mul", a, b)
        a, b = b, a
    x, addend = split_addend(a)
    if x is not None and b.constant != 1:
        x = binary("mul", x, b) if b.constant else None
    return _with_addend(x, addend * b.constant, a)


def _true_divide(a: Val, b: Val) -> Val:
    if a.dtype.kind in "iub":
        a, b = convert(a, f64), convert(b, f64)
    return binary("fdiv", a, b)


def _quotient(a: Val, b: Val) -> Val:
    """No CPU divides vectors of integers, but up to 32 bits a float64 quotient truncates to the right one."""
    sign = "u" if a.dtype.kind == "u" else "s"
    if a.lanes > 1 and a.dtype.itemsize <= 4 and b.constant is None and current().target.arch != "ptx":
        return unary(f"fpto{sign}i", _true_divide(a, b), a.dtype)
    return binary(f"{sign}div", a, b)


def truncating_divmod(a: Val, b: Val) -> tuple[Val, Val]:
    """C's integer / and %, but x / 0 = x % 0 = 0 and the lowest integer / -1 wraps."""
    if a.dtype.kind == "u":
        quotient = _quotient(a, select(b == 0, 1, b))
    else:
        quotient = select(b == -1, -a, _quotient(a, select((b == 0) | (b == -1), 1, b)))
    return select(b == 0, 0, quotient), select(b == 0, 0, a - quotient * b)


def _floor_divmod(a: Val, b: Val) -> tuple[Val, Val]:
    if a.dtype.kind not in "iu":
        raise TypeError(f"// and % take integers; for {a.dtype}, see lang.elementwise")
    if (divisor := b.constant) and a.constant is not None:
        return a.like(a.constant // divisor), a.like(a.constant % divisor)
    if divisor and divisor > 0 and divisor & (divisor - 1) == 0:
        return a >> (divisor.bit_length() - 1), a & (divisor - 1)
    quotient, rest = truncating_divmod(a, b)
    if a.dtype.kind == "u":
        return quotient, rest
    rounded_up = (rest != 0) & ((rest ^ b) < 0)
    return select(rounded_up, quotient - 1, quotient), select(rounded_up, rest + b, rest)


def _bitwise(opcode: str, fold: Callable[[int, int], int]) -> Callable[[Val, Val], Val]:
    def apply(a: Val, b: Val) -> Val:
        if a.constant is not None:
            a, b = b, a
        if b.constant is None:
            return binary(opcode, a, b)
        if a.constant is not None:
            return a.like(fold(a.constant, b.constant))
        ones = a.like(-1).constant
        if b.constant == (ones if opcode == "and" else 0):
            return a
        absorbs = opcode != "xor" and b.constant == (0 if opcode == "and" else ones)
        return b if absorbs else binary(opcode, a, b)

    return apply


def _shift(opcode: str, a: Val, count: Val) -> Val:
    """As in NumPy, a count that is negative or too large shifts every bit out."""
    bits = 8 * a.dtype.itemsize
    if count.constant == 0:
        return a
    in_range = convert(count, UNSIGNED[a.dtype.itemsize]) < bits
    if opcode == "ashr":
        return binary(opcode, a, select(in_range, count, bits - 1))
    if count.constant is None and current().target.arch == "ptx":
        count &= bits - 1  # or LLVM leaves the test to PTX's shift, which reads only 32 bits of the count
    return select(in_range, binary(opcode, a, count), 0)


_COMPARISONS = {  # the fold, then LLVM's predicates for floats, signed and unsigned integers
    "==": (operator.eq, "oeq", "eq", "eq"),
    "!=": (operator.ne, "une", "ne", "ne"),
    "<": (operator.lt, "olt", "slt", "ult"),
    "<=": (operator.le, "ole", "sle", "ule"),
}


def _compare(symbol: str, a: Val, b: Val) -> Val:
    fold, floating, signed, unsigned = _COMPARISONS[symbol]
    if a.constant is not None and b.constant is not None:
        return const(fold(a.constant, b.constant), boolean, a.lanes)
    if a.dtype in HALVES:
        raise TypeError(f"{a.dtype} is a storage type: cast it to float32 to compare it")
    kind = a.dtype.kind
    opcode = f"fcmp {floating}" if kind == "f" else f"icmp {signed if kind == 'i' else unsigned}"
    return pure(f"{opcode} {a.typed}, {b.name}", boolean, a.lanes, a, b)


_BINARY: dict[str, Callable[[Val, Val], Val]] = {
    "+": _add,
    "-": _subtract,
    "*": _multiply,
    "/": _true_divide,
    "//": lambda a, b: _floor_divmod(a, b)[0],
    "%": lambda a, b: _floor_divmod(a, b)[1],
    "&": _bitwise("and", operator.and_),
    "|": _bitwise("or", operator.or_),
    "^": _bitwise("xor", operator.xor),
    "<<": lambda a, b: _shift("shl", a, b),
    ">>": lambda a, b: _shift("ashr" if a.dtype.kind == "i" else "lshr", a, b),
    "<": lambda a, b: _compare("<", a, b),
    "<=": lambda a, b: _compare("<=", a, b),
}
