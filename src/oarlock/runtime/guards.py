"""Checks a program's guards against the sizes of a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from oarlock.errors import GraphError, InputError
from oarlock.ir import Guard, Symbol


class GuardFailed(InputError):
    """The program does not hold for these sizes. One that is specialised for them still might."""

    symbols: frozenset[Symbol] = frozenset()  # those that the false guards mention


def check_guards(guards: Iterable[Guard], sizes: Mapping[Symbol, int]) -> None:
    false = [guard for guard in guards if not guard.substitute(sizes).is_proved]
    try:
        for guard in false:
            guard.substitute(sizes).check()
    except GraphError as error:
        failure = GuardFailed(error.message, where=error.where)
    else:
        return
    failure.symbols = failure.symbols.union(*(guard.symbols for guard in false))
    try:
        raise failure
    finally:
        del failure  # or its traceback would hold it, and the caller's frames with their model
