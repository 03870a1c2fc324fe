"""If and while. Both formats let a block assign to outer variables; those become results and state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends import lists, ranks
from oarlock.frontends.lists import TensorList
from oarlock.ir import Symbol, Value

#: What a variable holds as it enters or leaves a region: None if nothing has been assigned to it.
Carried: TypeAlias = Value | TensorList | None
Variables: TypeAlias = Mapping[str, Carried]

# What Paddle's tracer stores in a variable that has no value yet: one float, whatever it will hold later.
_NO_VALUE = 1.77113e27


def branch(condition: Value, then: Callable[[], Variables], otherwise: Callable[[], Variables]) -> Variables:
    """The variables after one of two branches."""
    if (decided := ops.known(ops.cast(condition, bool))) is not None:
        return then() if decided.item() else otherwise()
    first: dict[str, Carried] = {}
    second: dict[str, Carried] = {}

    def trace_both() -> list[Carried]:
        since = Symbol("region")
        a, b = _entering(then()), _entering(otherwise())
        for name in a:
            first[name] = _conformed(a[name], b[name], since)
            second[name] = _conformed(b[name], first[name], since)
        return _assigned(first)

    return _refilled(first, lists.if_else(condition, trace_both, lambda: _assigned(second)))


class _Retrace(Exception):
    """The body has shown what some variables will hold, so their initial values have changed."""


def loop(
    condition: Value, body: Callable[[Variables], tuple[Value, Variables]], start: Variables
) -> Variables:
    """The variables after `while condition: condition, variables = body(variables)`."""
    initial = _entering(start)
    learnt: dict[str, Carried] = {}

    def step(*state: Carried) -> list[Carried]:
        again, variables = body(_refilled(initial, state))
        after = _entering(variables)
        learnt.update({name: after[name] for name in after if _says_more(after[name], initial[name])})
        if learnt:
            raise _Retrace
        return [again, *_assigned({name: _conformed(after[name], initial[name], since) for name in initial})]

    for _ in range(2 * len(initial) + 1):
        since = Symbol("region")
        try:
            return _refilled(initial, lists.loop(condition, step, _assigned(initial)))
        except _Retrace:
            initial.update({name: _conformed(initial[name], like, since) for name, like in learnt.items()})
            learnt.clear()
    raise Unsupported("the variables of this loop never settle on a type")


def _entering(variables: Variables) -> dict[str, Carried]:
    """The variables as they cross the edge of a region: with one rank, and None for the tracer's stand-in."""

    def entering(content: Carried) -> Carried:
        if isinstance(content, Value) and content.shape == (1,) and content.dtype.kind == "f":
            contents = ops.known(content)
            return None if contents is not None and abs(contents[0] / _NO_VALUE - 1) < 1e-6 else content
        return content

    return {name: entering(ranks.settled(content)) for name, content in variables.items()}


def _assigned(variables: Variables) -> list[Carried]:
    return [content for content in variables.values() if content is not None]


def _refilled(like: Variables, contents: Sequence[Carried]) -> Variables:
    """The inverse of `_assigned`."""
    rest = iter(contents)
    return {name: None if content is None else next(rest) for name, content in like.items()}


def _is_number(x: Value) -> bool:
    return x.rank == 0 and ops.known(x) is not None


def _says_more(a: Carried, b: Carried) -> bool:
    """A tensor says more than a scalar constant of another type, a tracer's way to declare a variable."""
    if isinstance(a, Value) and isinstance(b, Value):
        return _is_number(b) and not _is_number(a) and (a.rank, a.dtype) != (0, b.dtype)
    return a is not None and (b is None or (isinstance(a, TensorList) and isinstance(b, Value)))


def _conformed(content: Carried, like: Carried, since: Symbol) -> Carried:
    """`content` in the form of `like`, which may know more: a region's results must have one type."""
    if not _says_more(like, content):
        if (
            isinstance(content, Value)
            and isinstance(like, Value)
            and {content.shape, like.shape} == {(), (1,)}
        ):
            return ops.reshape(content, like.shape)
        return content
    if not isinstance(like, Value):
        return TensorList()
    shape = [size if lists.exists_before(size, since) else 0 for size in like.shape]
    number = content if isinstance(content, Value) else ops.constant(0)
    return ops.broadcast_to(ops.cast(number, like.dtype), shape)
