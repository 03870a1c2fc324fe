"""If and while. Both formats let a block assign to outer variables; those become results and state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.paddle.arrays import TensorArray
from oarlock.ir import Size, Symbol, Value, sizes

#: What a variable holds as it enters or leaves a region: None if nothing has been assigned to it.
Carried: TypeAlias = Value | TensorArray | None
Variables: TypeAlias = Mapping[str, Carried]

# What Paddle's tracer stores in a variable that has no value yet: one float, whatever it will hold later.
_NO_VALUE = 1.77113e27


def branch(condition: Value, then: Callable[[], Variables], otherwise: Callable[[], Variables]) -> Variables:
    """The variables after one of two branches."""
    if (decided := ops.known(ops.cast(condition, bool))) is not None:
        return then() if decided.item() else otherwise()
    first: dict[str, Carried] = {}
    second: dict[str, Carried] = {}

    def trace_both() -> list[Value]:
        since = Symbol("region")
        a, b = _packed(then()), _packed(otherwise())
        for name in a:
            first[name] = _conformed(a[name], b[name], since)
            second[name] = _conformed(b[name], first[name], since)
        return _tensors(first)

    return _refilled(first, ops.if_else(condition, trace_both, lambda: _tensors(second)))


class _Retrace(Exception):
    """The body has shown what some variables will hold, so their initial values have changed."""


def loop(
    condition: Value, body: Callable[[Variables], tuple[Value, Variables]], start: Variables
) -> Variables:
    """The variables after `while condition: condition, variables = body(variables)`."""
    initial = _packed(start)
    learnt: dict[str, Carried] = {}

    def step(*state: Value) -> list[Value]:
        again, variables = body(_refilled(initial, state))
        after = _packed(variables)
        learnt.update({name: after[name] for name in after if _says_more(after[name], initial[name])})
        if learnt:
            raise _Retrace
        return [again, *_tensors({name: _conformed(after[name], initial[name], since) for name in initial})]

    for _ in range(2 * len(initial) + 1):
        since = Symbol("region")
        try:
            return _refilled(initial, ops.loop(condition, step, _tensors(initial)))
        except _Retrace:
            initial.update({name: _conformed(initial[name], like, since) for name, like in learnt.items()})
            learnt.clear()
    raise Unsupported("the variables of this loop never settle on a type")


def _packed(variables: Variables) -> dict[str, Carried]:
    def packed(content: Carried) -> Carried:
        if isinstance(content, Value) and content.shape == (1,) and content.dtype.kind == "f":
            contents = ops.known(content)
            return None if contents is not None and abs(contents[0] / _NO_VALUE - 1) < 1e-6 else content
        return content.packed() if isinstance(content, TensorArray) else content

    return {name: packed(content) for name, content in variables.items()}


def _parts(content: Carried) -> list[Value]:
    parts = [content.stacked, content.lengths] if isinstance(content, TensorArray) else [content]
    return [part for part in parts if part]


def _tensors(variables: Variables) -> list[Value]:
    return [part for content in variables.values() for part in _parts(content)]


def _refilled(like: Variables, tensors: Sequence[Value]) -> Variables:
    """The inverse of `_tensors`."""
    rest = iter(tensors)

    def refilled(content: Carried) -> Carried:
        if isinstance(content, TensorArray):
            return TensorArray((), *(next(rest) for _ in _parts(content)))
        return content and next(rest)

    return {name: refilled(content) for name, content in like.items()}


def _is_number(x: Value) -> bool:
    return x.rank == 0 and ops.known(x) is not None


def _says_more(a: Carried, b: Carried) -> bool:
    """A tensor says more than a scalar constant of another type, a tracer's way to declare a variable."""
    if isinstance(a, Value) and isinstance(b, Value):
        return _is_number(b) and not _is_number(a) and (a.rank, a.dtype) != (0, b.dtype)
    return len(_parts(a)) > len(_parts(b))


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
    model = _parts(like)[0]
    shape = [size if _exists_before(size, since) else 0 for size in model.shape]
    if not isinstance(like, TensorArray):
        number = content if isinstance(content, Value) else ops.constant(0)
        return ops.broadcast_to(ops.cast(number, model.dtype), shape)
    if not isinstance(content, TensorArray) or not content.stacked:
        content = TensorArray(stacked=ops.full([0, *shape[1:]], 0, model.dtype))
    return content.ragged() if like.lengths else content


def _exists_before(size: Size, since: Symbol) -> bool:
    """Whether the size has a value outside a region whose own symbols are all newer than `since`."""
    return all(symbol.serial < since.serial for symbol in sizes.symbols_of([size]))
