"""Checks a program's guards against the sizes of a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from oarlock.errors import GraphError, InputError
from oarlock.ir import Guard, Symbol
from oarlock.runtime.size_code import SizeCode


class GuardFailed(InputError):
    """The program does not hold for these sizes. One that is specialised for them still might."""

    symbols: frozenset[Symbol] = frozenset()  # those that the false guards mention

    @classmethod
    def of(cls, error: GraphError, false: Iterable[Guard]) -> GuardFailed:
        failure = cls(error.message, where=error.where)
        failure.symbols = failure.symbols.union(*(guard.symbols for guard in false))
        return failure


class Guards:
    """Guards, compiled for checking."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = list(guards)
        code = SizeCode()
        self._verdicts = code.function(
            [[f"{code[g.left]} {'==' if g.equal else '>='} {code[g.right]}" for g in self._guards]]
        )
        self.symbols = tuple(code.parameters)

    def failing(self, sizes: Mapping[Symbol, int]) -> list[Guard]:
        (verdicts,) = self._verdicts(*[sizes[symbol] for symbol in self.symbols])
        return [guard for guard, holds in zip(self._guards, verdicts) if not holds]

    def check(self, sizes: Mapping[Symbol, int]) -> None:
        if not (false := self.failing(sizes)):
            return
        try:
            false[0].substitute(sizes).check()
        except GraphError as error:
            raise GuardFailed.of(error, false) from None
