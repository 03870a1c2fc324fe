"""Tensors whose rank depends on a size, as after a squeeze of an axis that may be 1.

Every value of a graph has one rank. So an importer follows such a tensor as `Cases`, and maps each op that
reads it once for each case. A case that an op cannot take is dropped. Where the ranks agree again, the ops
since the cases parted are mapped anew, as the branches of an `If`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from oarlock import ops
from oarlock.errors import NeedsValues, OarlockError
from oarlock.frontends.mapping import located
from oarlock.ir import Size, Value, next_serial, sizes
from oarlock.ir.guards import location

#: Maps an op: its operands to its results.
Step: TypeAlias = Callable[..., Sequence[Any]]

_MOST_DRAFTS = 32  # of one op, whose operands' ranks may depend on several sizes


@dataclass(frozen=True, eq=False)
class _Fork:
    """An op that is mapped once for each value of `selector`, with the `drafts` of its results."""

    selector: Size
    steps: Mapping[int, Step]
    operands: Sequence[Any]
    drafts: Mapping[int, Sequence[Any]]
    where: str = field(default_factory=location.get)
    serial: int = field(default_factory=next_serial)


@dataclass(frozen=True)
class Cases:
    """A result of a fork."""

    fork: _Fork
    index: int

    @property
    def drafts(self) -> dict[int, Any]:
        """What it is in each case, the likeliest first. A draft is guarded to run only in its case."""
        return {case: results[self.index] for case, results in self.fork.drafts.items()}


def choose(selector: Size, steps: Mapping[int, Step], traced: Mapping[int, Step] | None = None) -> list[Any]:
    """The results of the step whose key `selector` equals. `traced` gives them without mapping again."""
    if isinstance(selector, int):
        return list(steps[selector]())

    def guarded(case: int, step: Step) -> list[Any]:
        message = "the model's ops do not fit the rank that this result has for these sizes"
        return [ops.expect_equal(y, selector, case, message) if isinstance(y, Value) else y for y in step()]

    own, first = ({case: partial(guarded, case, s[case]) for case in s} for s in (steps, traced or steps))
    return _joined(_Fork(selector, own, (), attempts(first)))


def squeeze(x: Value, axes: Collection[int]) -> Value | Cases:
    """x without those of `axes` that have length 1. No axes stand for all."""
    ones = [sizes.one_if_equal(n, 1) if axis in axes or not axes else 0 for axis, n in enumerate(x.shape)]
    x = ops.squeeze(x, [axis for axis, one in enumerate(ones) if one == 1])
    ones = [one for one in ones if one != 1]
    free = [axis for axis, one in enumerate(ones) if one != 0]

    def without(count: int) -> list[Value]:
        """The shape is a sum over the ways to drop `count` axes, of which one holds."""
        ways = list(itertools.combinations(free, count))
        shapes = [[n for axis, n in enumerate(x.shape) if axis not in way] for way in ways]
        holds = [sizes.one_if_equal(sizes.total(ones[axis] for axis in way), count) for way in ways]
        shape = [
            lengths[0] if len(set(lengths)) == 1 else sizes.total(map(operator.mul, lengths, holds))
            for lengths in zip(*shapes)
        ]
        return [ops.reshape(x, shape)]

    likeliest_first = range(len(free), -1, -1) if axes else range(len(free) + 1)
    counts = [count for count in likeliest_first if math.comb(len(free), count) <= _MOST_DRAFTS]
    y: Value | Cases = choose(sizes.total(ones), {count: partial(without, count) for count in counts})[0]
    return y


def apply(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
    """step(*operands), in each of their cases."""
    if not (varying := [x for x in operands if isinstance(x, Cases)]):
        return step(*operands)
    selector = varying[0].fork.selector
    if math.prod({x.fork.selector: len(list(leaves(x))) for x in varying}.values()) > _MOST_DRAFTS:
        return apply(step, [*map(settled, operands)])
    related = {x: x.drafts for x in varying if x.fork.selector == selector}
    cases = [case for case in varying[0].drafts if all(case in drafts for drafts in related.values())]

    def draft(case: int) -> Sequence[Any]:
        return apply(step, [x.drafts[case] if _follows(x, selector) else x for x in operands])

    if not cases:
        return apply(step, [*map(settled, operands)])
    drafts = attempts({case: partial(draft, case) for case in cases})
    return _joined(_Fork(selector, dict.fromkeys(drafts, step), operands, drafts))


def settled(x: Any) -> Any:
    """x in its likeliest case, for a place that has one rank, such as a loop's state."""
    return next(leaves(x))


def _follows(x: Any, selector: Size) -> bool:
    return isinstance(x, Cases) and x.fork.selector == selector


def leaves(x: Any) -> Iterator[Any]:
    """What x is in each of its cases."""
    if isinstance(x, Cases):
        for draft in x.drafts.values():
            yield from leaves(draft)
    else:
        yield x


def attempts(
    steps: Mapping[int, Step], refusal: type[OarlockError] = OarlockError
) -> dict[int, Sequence[Any]]:
    """The results of the steps that succeed, of which there must be one."""
    results, errors = {}, []
    for case, step in steps.items():
        try:
            with located(location.get()):
                results[case] = step()
        except NeedsValues:
            raise
        except refusal as error:
            errors.append(error.copy())
    if not results:
        raise errors.pop(0)
    return results


def _joined(fork: _Fork) -> list[Any]:
    """The fork's results, as plain values wherever the cases allow it."""
    first, *others = fork.drafts.values()
    if not others:
        return list(first)
    results: list[Any] = [Cases(fork, i) for i in range(min(map(len, fork.drafts.values())))]
    alike = []
    for x in results[:]:
        drafts = list(x.drafts.values())
        if all(draft is drafts[0] for draft in drafts):
            results[x.index] = drafts[0]
        elif all(
            isinstance(y, Value) and (y.dtype, y.rank) == (drafts[0].dtype, drafts[0].rank) for y in drafts
        ):
            contents = list(map(ops.known, drafts))
            if all(c is None for c in contents):  # a shape must stay known
                alike.append(x)
            elif all(c is not None and np.array_equal(c, contents[0]) for c in contents):  # type: ignore[arg-type]
                results[x.index] = drafts[0]
    for x, y in zip(alike, switch(alike, lambda *ys: ys) if alike else ()):
        results[x.index] = y
    return results


def switch(results: Sequence[Cases], then: Step) -> Sequence[Value]:
    """then(*results), for results of one fork, in a branch for each case."""
    fork = results[0].fork

    def branch(case: int, *others: int) -> Sequence[Value]:
        if others:
            holds = ops.equal(ops.size_tensor(fork.selector), case)
            return ops.if_else(holds, partial(branch, case), partial(branch, *others))
        mapped = _mapped_again(fork, case)
        return then(*(mapped[x.index] for x in results))

    return branch(*fork.drafts)


def _mapped_again(last: _Fork, case: int) -> Sequence[Any]:
    forks, stack = {last}, [last]
    while stack:
        earlier = {x.fork for x in stack.pop().operands if _follows(x, last.selector)} - forks
        forks |= earlier
        stack += earlier
    results: dict[_Fork, Sequence[Any]] = {}
    for fork in sorted(forks, key=lambda fork: fork.serial):
        operands = [results[x.fork][x.index] if _follows(x, last.selector) else x for x in fork.operands]
        with located(fork.where):
            results[fork] = apply(fork.steps[case], operands)
    return results[last]
