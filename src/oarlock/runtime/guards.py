"""Checks a program's guards against the sizes of a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from oarlock.errors import InputError
from oarlock.ir import Guard, Symbol
from oarlock.runtime.size_code import SizeCode


class GuardFailed(InputError):
    """The program does not hold for these sizes. One that is specialised for them still might."""

    @classmethod
    def of(cls, guard: Guard) -> GuardFailed:
        """The error for a guard whose sides are numbers."""
        relation = "is not" if guard.equal else "is less than"
        return cls(f"{guard.message}: {guard.left} {relation} {guard.right}", where=guard.where)


class Guards:
    """Guards, compiled for checking."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = list(guards)
        code = SizeCode()
        self._verdicts = code.function(
            [[f"{code[g.left]} {'==' if g.equal else '>='} {code[g.right]}" for g in self._guards]]
        )
        self.symbols = tuple(code.parameters)

    def failing(self, sizes: Mapping[Symbol, int]) -> Sequence[Guard]:
        """The guards that are false, with numbers for their symbols."""
        (verdicts,) = self._verdicts(*[sizes[symbol] for symbol in self.symbols])
        return [guard.substitute(sizes) for guard, holds in zip(self._guards, verdicts) if not holds]

    def check(self, sizes: Mapping[Symbol, int]) -> None:
        if failing := self.failing(sizes):
            raise GuardFailed.of(failing[0])
