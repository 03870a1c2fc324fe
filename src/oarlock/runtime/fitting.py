"""Finds sizes near those of a run that satisfy a program's guards."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from oarlock.errors import InputError
from oarlock.ir import Guard, Symbol
from oarlock.ir.sizes import Binary, as_int, evaluate
from oarlock.program import Compiled
from oarlock.runtime.ports import bind_sizes

NamedShapes: TypeAlias = Mapping[str, tuple[int, ...]]

_REACH = 256  # how far lengths are tried one by one, and the largest step that is looked for
_MULTIPLES = 8  # that must hold in a row


@dataclass(frozen=True)
class Fit:
    #: Of the inputs that have to change.
    shapes: NamedShapes
    #: For an input and an axis, a number whose multiples it takes.
    steps: Mapping[tuple[str, int], int]

    def __str__(self) -> str:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in self.shapes.items())
        steps = (f"axis {axis} of {name} takes multiples of {n}" for (name, axis), n in self.steps.items())
        return "; ".join([f"{shapes} would fit", *steps])


def nearest_fit(
    compiled: Compiled, shapes: NamedShapes, movable: Collection[str] | None = None
) -> Fit | None:
    """Changes one size at a time, in the `movable` inputs. None if that is not needed, or is not enough."""
    declared = {name: view.shape for name, view in zip(compiled.input_names, compiled.program.inputs)}
    declared = {name: shape for name, shape in declared.items() if name in shapes}
    try:
        sizes = bind_sizes([*declared], [*declared.values()], [shapes[name] for name in declared])
    except InputError:
        return None
    guards = [guard for guard in compiled.program.guards if guard.symbols <= sizes.keys()]
    held = {n for name in declared if movable is not None and name not in movable for n in declared[name]}
    waiting, steps = [symbol for symbol in sizes if symbol not in held], {}
    while waiting:
        symbol = waiting.pop()
        own = [guard for guard in guards if symbol in guard.symbols]
        settled = [guard for guard in own if guard.symbols.isdisjoint(waiting)]
        for required in own, settled:
            if found := _Search(required, sizes, symbol).nearest():
                sizes[symbol], steps[symbol] = found
                break
    fitted = {name: tuple(as_int(evaluate(n, _known(sizes))) for n in declared[name]) for name in declared}
    changed = {name: shape for name, shape in fitted.items() if shape != shapes[name]}
    if not (changed and _hold(guards, sizes)):
        return None
    axes = (((name, axis), n) for name in changed for axis, n in enumerate(declared[name]))
    return Fit(changed, {axis: steps[n] for axis, n in axes if isinstance(n, Symbol) and steps.get(n, 1) > 1})


class _Search:
    """For the length of one symbol, with the others as they are."""

    def __init__(self, guards: Sequence[Guard], sizes: Mapping[Symbol, int], symbol: Symbol) -> None:
        self._guards, self._sizes, self._symbol = guards, sizes, symbol

    def nearest(self) -> tuple[int, int] | None:
        """A length and its step. A multiple is preferred: a strided network gives it back exactly."""
        n = self._sizes[self._symbol]
        if _hold(self._guards, self._sizes):
            return n, 1
        lengths = {*range(n - _REACH, n + _REACH), *self._guesses(n)}
        tried = sorted(lengths, key=lambda m: (m == 1, abs(m - n), -m))  # a length of 1 would only broadcast
        if (length := next(filter(self._takes, tried), None)) is None:
            return None
        for step in range(1, _REACH + 1):
            first = -(-length // step) * step
            if all(self._takes(first + i * step) for i in range(_MULTIPLES)):
                return min(filter(self._takes, (first, first - step)), key=lambda m: abs(m - n)), step
        return length, 1

    def _takes(self, length: int) -> bool:
        return length > 0 and _hold(self._guards, {**self._sizes, self._symbol: length})

    def _guesses(self, n: int) -> Iterator[int]:
        """Where each guard would turn true if it were linear, and what it compares lengths with."""
        known = _known(self._sizes)
        for guard in self._guards:
            here, there = _gap(guard, known), _gap(guard, _known({**self._sizes, self._symbol: n + _REACH}))
            if here is not None and there is not None and here != there:
                yield (root := n + here * _REACH // (here - there))
                yield root + 1
        for atom in [atom for atom in known if isinstance(atom, Binary)]:
            for side in (as_int(evaluate(side, known)) for side in (atom.left, atom.right)):
                yield from (side, n + side, n - side)


def _known(sizes: Mapping[Symbol, int]) -> dict[Any, Any]:
    """For `evaluate`, which adds to it."""
    return dict(sizes)


def _gap(guard: Guard, known: dict[Any, Any]) -> int | None:
    try:
        return as_int(evaluate(guard.left, known) - evaluate(guard.right, known))
    except ZeroDivisionError:
        return None


def _hold(guards: Sequence[Guard], sizes: Mapping[Symbol, int]) -> bool:
    known = _known(sizes)
    gaps = ((guard, _gap(guard, known)) for guard in guards)
    return all(gap is not None and (gap == 0 if guard.equal else gap >= 0) for guard, gap in gaps)
