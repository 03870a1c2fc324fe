"""Routines: functions that are written and compiled once, for all the kernels that call them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, NamedTuple, ParamSpec

from oarlock.lang.calls import call
from oarlock.lang.emitter import current
from oarlock.lang.memory import Ptr
from oarlock.lang.module import Module
from oarlock.lang.types import DType, Pointer, Target
from oarlock.lang.values import Val

Parameters = ParamSpec("Parameters")


class _Passed(NamedTuple):
    """Stands for an argument that is passed at run time."""

    kind: DType | Pointer


def routine(body: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Makes a function that writes code write a call to that code.

    Pointers and scalar values are passed. Other arguments must be hashable, and each combination of them has
    code of its own. A call costs the caller its vector registers. A routine calls no other.
    """

    @wraps(body)
    def write_call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> None:
        assert not keywords, "a routine's arguments are positional"
        emitter = current()
        symbol, text = _written(body, emitter.target, *map(_outline, arguments))
        emitter.routines[symbol] = text
        call(symbol, None, *(x for x in arguments if isinstance(x, Val | Ptr)))

    return write_call


def _outline(argument: Any) -> Any:
    if isinstance(argument, Ptr):
        return _Passed(Pointer(argument.dtype, argument.space))
    return _Passed(argument.dtype) if isinstance(argument, Val) else argument


@lru_cache(maxsize=256, typed=True)
def _written(body: Callable[..., None], target: Target, *outline: Any) -> tuple[str, str]:
    """Its symbol, which follows from its code, and its module's text."""
    module, name = Module(target), body.__name__.lstrip("_")
    with module.function(name, [x.kind for x in outline if isinstance(x, _Passed)]) as parameters:
        passed = iter(parameters)
        body(*(next(passed) if isinstance(x, _Passed) else x for x in outline))
        assert not current().routines, "a routine calls no other"
    text = module.text()
    symbol = f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return symbol, text.replace(f"@{name}(", f"@{symbol}(", 1)
