"""Structured control flow, and the mutable registers that become phi nodes where it joins."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar, overload

from numpy.typing import DTypeLike

from oarlock.lang.emitter import Scope, current
from oarlock.lang.types import Scalar, boolean
from oarlock.lang.values import Index, Val, as_val, unify


class Held(Protocol):
    """What a register holds: a Val or a Ptr."""

    @property
    def name(self) -> str: ...
    @property
    def spelling(self) -> str: ...
    def renamed(self, name: str, depth: int) -> Self: ...
    def like(self, value: Any) -> Self: ...


T = TypeVar("T", bound=Held)


class Register(Generic[T]):
    """A variable that branches and loops may change."""

    def __init__(self, initial: T) -> None:
        self._initial = initial
        self.depth = current().depth
        self.set(initial)

    def get(self) -> T:
        emitter = current()
        for depth in range(emitter.depth, -1, -1):
            scope = emitter.scopes[depth]
            value: T | None = scope.assigned.get(self, scope.carried.get(self))
            if value is not None:
                return value
            if scope.is_loop:  # the rest of the body may yet assign it
                value = scope.carried[self] = self._initial.renamed(emitter.fresh(), depth)
                return value
        raise AssertionError("a register is read outside the scope that made it")

    def set(self, value: T | Scalar) -> None:
        current().scope.assigned[self] = self._initial.like(value)


@overload
def register(initial: T) -> Register[T]: ...
@overload
def register(
    initial: Val | Scalar, dtype: DTypeLike | None = None, lanes: int | None = None
) -> Register[Val]: ...
def register(initial: Any, dtype: DTypeLike | None = None, lanes: int | None = None) -> Any:
    """A new register. A Python int makes an int64 one unless `dtype` says otherwise."""
    is_pointer = hasattr(initial, "space")
    return Register(initial if is_pointer else as_val(initial, dtype, lanes))


class Edge(NamedTuple):
    """A jump from the block `label`, and the registers assigned on the way to it."""

    label: str
    assigned: dict[Register[Any], Any]


def _phi(incoming: list[tuple[Held, str]]) -> str:
    pairs = ", ".join([f"[{value.name}, %{label}]" for value, label in incoming])
    return f"phi {incoming[0][0].spelling} {pairs}"


def _join(label: str, edges: list[Edge]) -> None:
    """Starts the block where `edges` meet, with a phi for each register that one of them set."""
    emitter = current()
    changed = {r: None for edge in edges for r in edge.assigned if r.depth <= emitter.depth}
    emitter.start_block(label)
    for r in changed:
        incoming = [(e.assigned[r] if r in e.assigned else r.get(), e.label) for e in edges]
        emitter.scope.assigned[r] = incoming[0][0].renamed(*emitter.effect(_phi(incoming)))


@contextmanager
def _discarded() -> Iterator[None]:
    """Python cannot skip the body of a `with`, so code that never runs is written and dropped."""
    current().open("dead")
    yield
    current().close()


class _Branch(NamedTuple):
    """A finished `when`, with what it takes to write it again with an else arm."""

    condition: Val
    body: Scope
    start: int  # where its text begins and ends in the parent
    end: int
    before: Edge


def _known(condition: Val | bool) -> bool | None:
    known = condition.constant if isinstance(condition, Val) else condition
    return None if known is None else bool(known)


def _write_branch(condition: Val, arms: list[Scope]) -> None:
    emitter = current()
    join, lines = emitter.fresh("join"), emitter.scope.lines
    edges = [Edge(arm.label, arm.assigned) for arm in arms]
    if len(arms) == 1:
        edges.append(Edge(emitter.scope.label, {}))
    alternative = arms[1].entry if len(arms) == 2 else join
    lines.append(f"br {condition.typed}, label %{arms[0].entry}, label %{alternative}")
    for arm in arms:
        lines += [f"{arm.entry}:", *arm.lines, f"br label %{join}"]
    _join(join, edges)


@contextmanager
def when(condition: Val | bool) -> Iterator[None]:
    """Runs the body if the scalar `condition` holds."""
    emitter, known = current(), _known(condition)
    parent = emitter.scope
    if known is None:
        condition = as_val(condition, boolean, 1)
        emitter.open("then")
        yield
        body, start = emitter.close(), len(parent.lines)
        before = Edge(parent.label, dict(parent.assigned))
        _write_branch(condition, [body])
        parent.last_branch = _Branch(condition, body, start, len(parent.lines), before)
        return
    if known:
        yield
    else:
        with _discarded():
            yield
    parent.last_branch = known


@contextmanager
def otherwise() -> Iterator[None]:
    """Runs the body if the `when` just before it did not run."""
    emitter = current()
    parent, branch = emitter.scope, emitter.scope.last_branch
    assert branch is not None, "otherwise() must follow when()"
    if isinstance(branch, bool):
        with when(not branch):
            yield
    else:
        assert len(parent.lines) == branch.end, "otherwise() must directly follow when()"
        del parent.lines[branch.start :]
        parent.label, parent.assigned = branch.before
        emitter.open("else")
        yield
        _write_branch(branch.condition, [branch.body, emitter.close()])
    parent.last_branch = None


def _write_loop(enter: Val, repeat: Val, header: Callable[[str, str], list[str]]) -> None:
    """Closes the loop being written. `header` gives its own phis from its two predecessors."""
    emitter = current()
    scope = emitter.scope
    exits = [] if repeat.constant else [Edge(scope.label, scope.assigned)]
    exits += scope.breaks or []
    outer = [r for r in scope.assigned if r.depth < emitter.depth]
    for r in outer:  # a break before the assignment sees the value from the last trip
        if r not in scope.carried and any(r not in edge.assigned for edge in exits):
            scope.carried[r] = scope.assigned[r].renamed(emitter.fresh(), emitter.depth)
    carried = {r: scope.carried[r] for r in outer if r in scope.carried}
    exits = [Edge(edge.label, carried | edge.assigned) for edge in exits]
    emitter.close()

    parent, done = emitter.scope, f"{scope.entry}.done"
    phis, aliases = header(parent.label, scope.label), []
    for r, value in scope.carried.items():
        if r in scope.assigned:
            incoming = [(r.get(), parent.label), (scope.assigned[r], scope.label)]
            phis.append(f"{value.name} = {_phi(incoming)}")
        else:
            kind = value.spelling
            aliases.append(f"{value.name} = bitcast {kind} {r.get().name} to {kind}")
    if not enter.constant:
        exits.append(Edge(parent.label, {}))
    parent.lines += [*aliases, _jump(enter, scope.entry, done), f"{scope.entry}:", *phis]
    parent.lines += [*scope.lines, _jump(repeat, scope.entry, done)]
    _join(done, exits)


def _jump(condition: Val, taken: str, not_taken: str) -> str:
    if condition.constant:
        return f"br label %{taken}"
    return f"br {condition.typed}, label %{taken}, label %{not_taken}"


@contextmanager
def loop(
    start: Index, stop: Index | None = None, step: Index = 1, *, is_hot: bool = False
) -> Iterator[Index]:
    """Runs the body for each index of range(start, stop, step). A run-time step is positive.

    The index is an int64 unless the bounds are narrower. One known trip gives `start` itself.

    Only if it `is_hot` may a CPU's code generator turn the index's multiples into running pointers. That
    search, loop strength reduction, would take a third of its time, and gains nothing in most loops.
    """
    if stop is None:
        start, stop = 0, start
    first, limit, stride = unify(start, stop, step)
    descends = stride.constant is not None and stride.constant < 0
    enter = first > limit if descends else first < limit
    if _known(enter) is False:
        with _discarded():
            yield start
        return
    bounds = first.constant, limit.constant, stride.constant
    if None not in bounds and len(range(*bounds)) == 1:
        yield start
        return
    emitter = current()
    emitter.open("loop", is_loop=True)
    index = first.renamed(emitter.fresh("%i"), emitter.depth)
    yield index
    following = index.renamed(*emitter.effect(f"add nsw {index.typed}, {stride.name}"))
    if not is_hot and emitter.target.arch != "ptx":
        following = index.renamed(*emitter.effect(f"freeze {following.typed}"))
    _write_loop(
        enter,
        following > limit if descends else following < limit,
        lambda entry, latch: [f"{index.name} = {_phi([(first, entry), (following, latch)])}"],
    )


@contextmanager
def forever() -> Iterator[None]:
    """Repeats the body until `break_if` or `ret` leaves it."""
    current().open("loop", is_loop=True).breaks = []
    yield
    _write_loop(as_val(True), as_val(True), lambda entry, latch: [])


@contextmanager
def while_loop(condition: Callable[[], Val | bool]) -> Iterator[None]:
    """Repeats the body for as long as `condition()` holds before it."""
    with forever():
        break_if(~as_val(condition(), boolean))
        yield


def break_if(condition: Val | bool) -> None:
    """Leaves the innermost loop, which must be a `forever` or a `while_loop`."""
    emitter = current()
    depth = max(depth for depth, scope in enumerate(emitter.scopes) if scope.is_loop)
    inside = emitter.scopes[depth:]
    assert inside[0].breaks is not None, "a counted loop cannot be broken"
    if any(scope.entry.startswith("dead") for scope in inside):
        return
    assigned = {r: value for scope in inside for r, value in scope.assigned.items()}
    inside[0].breaks.append(Edge(emitter.scope.label, assigned))
    stay, test = emitter.fresh("stay"), as_val(condition, boolean, 1)
    emitter.statement(f"br {test.typed}, label %{inside[0].entry}.done, label %{stay}")
    emitter.start_block(stay)


def ret(value: Held | None = None) -> None:
    """Returns from the function. `value` must have the function's result type."""
    emitter = current()
    emitter.statement("ret void" if value is None else f"ret {value.spelling} {value.name}")
    emitter.start_block(emitter.fresh("unreachable"))
