"""Calls to intrinsics, to other functions and through addresses."""

from __future__ import annotations

from typing import Any, TypeAlias, overload

import numpy as np

from oarlock.lang.control import Held
from oarlock.lang.emitter import current, target
from oarlock.lang.types import DType, i32, i64, spell
from oarlock.lang.values import Val, as_val, const

ValType: TypeAlias = DType | tuple[DType, int]  # a scalar, or (dtype, lanes)
Argument: TypeAlias = Held | int | str  # an int is an int64; a str is a typed LLVM operand


def call_text(callee: str | Held, result: str, *arguments: Argument) -> str:
    """The text of a call. A named callee is declared from the types at its first call."""
    operands = [_typed(argument) for argument in arguments]
    emitter = current()
    if isinstance(callee, str):
        symbol = f"@{callee}"
        types = ", ".join([kind.partition(" align")[0] for kind, _ in operands])
        emitter.declarations.setdefault(symbol, f"declare {result} {symbol}({types})")
    elif isinstance(callee, Val):
        symbol = emitter.pure(f"inttoptr {callee.typed} to ptr").text
    else:
        symbol = callee.name
    return f"call {result} {symbol}({', '.join([f'{kind} {name}' for kind, name in operands])})"


def _typed(argument: Argument) -> tuple[str, str]:
    if isinstance(argument, str):
        kind, _, name = argument.rpartition(" ")
        return kind, name
    held = as_val(argument) if isinstance(argument, int) else argument
    return held.spelling, held.name


@overload
def call(callee: str | Held, result: None, *arguments: Argument) -> None: ...
@overload
def call(callee: str | Held, result: ValType, *arguments: Argument) -> Val: ...
def call(callee: str | Held, result: Any, *arguments: Argument) -> Val | None:
    """Calls a function by name (of this module, or external) or by address (a Ptr or an int64)."""
    if result is None:
        current().statement(call_text(callee, "void", *arguments))
        return None
    dtype, lanes = result if isinstance(result, tuple) else (np.dtype(result), 1)
    return Val(*current().effect(call_text(callee, spell(dtype, lanes), *arguments)), dtype, lanes)


def intrinsic(name: str, result: ValType, *arguments: Argument) -> Val:
    """A pure intrinsic by its full name: equal calls are made once. Others go through `call`."""
    dtype, lanes = result if isinstance(result, tuple) else (np.dtype(result), 1)
    return Val(*current().pure(call_text(name, spell(dtype, lanes), *arguments)), dtype, lanes)


def spin_hint() -> None:
    """Tells the processor that this is a waiting loop."""
    if target().arch == "x86":
        call("llvm.x86.sse2.pause", None)
    else:
        call("llvm.aarch64.hint", None, const(1, i32))  # yield


def cycle_counter() -> Val:
    """Ticks of a counter that runs at a fixed rate, which differs from machine to machine."""
    return call("llvm.readcyclecounter", i64)
