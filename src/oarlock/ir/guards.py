"""What a shape rule demands: checked at once where it can be, and otherwise kept as a guard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from oarlock.errors import GraphError, OarlockError
from oarlock.ir.sizes import Size, Symbol, is_nonnegative, substitute, symbols_of

location: ContextVar[str] = ContextVar("location", default="")
pending_guards: ContextVar[list[Guard]] = ContextVar("pending_guards")


@contextmanager
def located(where: str) -> Iterator[None]:
    """Name the place in the user's model that the nodes made and the errors raised inside come from."""
    token = location.set(where)
    try:
        yield
    except OarlockError as error:
        error.where = error.where or where
        raise
    finally:
        location.reset(token)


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
        return self.left == self.right if self.equal else is_nonnegative(self.left - self.right)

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
    guard = Guard(a, b, equal, message, location.get())
    if not guard.is_proved:
        pending_guards.get().append(guard.check())
