"""What a shape rule demands: checked at once where it can be, and otherwise kept as a guard."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from oarlock.errors import GraphError, OarlockError
from oarlock.ir.sizes import Size, Symbol, is_nonnegative, substitute, symbols_of

location: ContextVar[str] = ContextVar("location", default="")
pending_guards: ContextVar[list[Guard]] = ContextVar("pending_guards")


class located:
    """Names the place in the user's model that the nodes made and the errors raised inside come from."""

    def __init__(self, where: str) -> None:
        self._where = where

    def __enter__(self) -> None:
        self._token = location.set(self._where)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        location.reset(self._token)
        if isinstance(error, OarlockError):
            error.where = error.where or self._where


@dataclass(frozen=True)
class Guard:
    """`left == right` or `left >= right`, to be checked once the sizes are known."""

    left: Size
    right: Size
    equal: bool
    message: str = field(compare=False)
    where: str = field(compare=False, default="")

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of((self.left, self.right))

    @property
    def is_proved(self) -> bool:
        return _is_proved(self.left, self.right, self.equal)

    def substitute(self, sizes: Mapping[Symbol, Size]) -> Guard:
        return replace(self, left=substitute(self.left, sizes), right=substitute(self.right, sizes))

    def check(self) -> Guard:
        """Raise if the guard is false whatever values its symbols take."""
        gap = self.left - self.right
        if isinstance(gap, int) and not self.is_proved:
            relation = "is not" if self.equal else "is less than"
            raise GraphError(f"{self.message}: {self.left} {relation} {self.right}", where=self.where)
        return self

    def __str__(self) -> str:
        return f"{self.left} {'==' if self.equal else '>='} {self.right}"


def require(condition: object, message: str, hint: str = "") -> None:
    if not condition:
        raise GraphError(message, hint)


def require_equal(a: Size, b: Size, message: str) -> Size:
    """In a shape rule: demand a == b, and return the one that says more."""
    _demand(a, b, True, message)
    return b if isinstance(b, int) else a


def require_at_least(a: Size, b: Size, message: str) -> None:
    """In a shape rule: demand a >= b."""
    _demand(a, b, False, message)


def _demand(a: Size, b: Size, equal: bool, message: str) -> None:
    if not _is_proved(a, b, equal):
        pending_guards.get().append(Guard(a, b, equal, message, location.get()).check())


def _is_proved(a: Size, b: Size, equal: bool) -> bool:
    return a == b if equal else is_nonnegative(a - b)
