"""Einstein summation, as one batched matrix product for each operand after the first."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from oarlock.ir import Size, Value, require, sizes
from oarlock.ops.broadcasting import broadcastable, expand
from oarlock.ops.indexing import take_along_axis
from oarlock.ops.reduction import reduce_sum
from oarlock.ops.reshaping import positions, reshape, squeeze, transpose

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    value: Value
    labels: Sequence[str]

    def lengths(self, labels: Sequence[str]) -> list[Size]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def grouped(self, *groups: Sequence[str]) -> Value:
        """With an axis for each group of labels."""
        ordered = transpose(self.value, [self.labels.index(label) for group in groups for label in group])
        return reshape(ordered, [sizes.product(self.lengths(group)) for group in groups])

    def summed_to(self, kept: Collection[str]) -> "_Term":
        dropped = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Term(reduce_sum(self.value, dropped), [label for label in self.labels if label in kept])


def einsum(equation: str, *operands: Value) -> Value:
    """NumPy's einsum. Operands are contracted from left to right."""
    inputs, output = _parse(equation, [x.rank for x in operands])
    result, *rest = map(_simplified, operands, inputs)
    for i, term in enumerate(rest):
        result = _contract(
            result, term, {*output, *(label for later in rest[i + 1 :] for label in later.labels)}
        )
    result = result.summed_to(output)
    return result.grouped(*([label] if label in result.labels else [] for label in output))


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. Those under an ellipsis are numbers, from its end."""
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    require(match, f"{equation!r} is not an einsum equation")
    assert match
    terms = match[1].split(",")
    require(len(terms) == len(ranks), f"{equation!r} does not name {len(ranks)} operands")

    def labels(term: str, hidden: int) -> list[str]:
        before, ellipsis, after = term.partition("...")
        return [*before, *(map(str, range(-hidden, 0)) if ellipsis else ()), *after]

    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    inputs = list(map(labels, terms, hidden))
    require(list(map(len, inputs)) == list(ranks), f"{equation!r} does not fit operands of ranks {ranks}")
    uses = Counter(label for term in inputs for label in term)
    implicit = "..." + "".join(sorted(label for label, n in uses.items() if n == 1 and label.isalpha()))
    output = labels(implicit if match[2] is None else match[2], max(hidden))
    require(len(set(output) & set(uses)) == len(output), f"the result of {equation!r} has a stray label")
    return inputs, output


def _simplified(x: Value, labels: list[str]) -> _Term:
    """With each repeated label's diagonal taken, and without the axes of size 1, which broadcast."""
    for axis in reversed(range(x.rank)):
        if (first := labels.index(labels[axis])) != axis:
            require(x.shape[first] == x.shape[axis], f"the axes labelled {labels[axis]} differ in {x.type}")
            x = take_along_axis(x, positions(x.shape, first), axis)
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    return _Term(squeeze(x, ones), [label for axis, label in enumerate(labels) if axis not in ones])


def _broadcastable(a: _Term, b: _Term) -> tuple[_Term, _Term]:
    """The terms, each expanded on the axes that may be 1 where the other's are not."""
    labels = list(dict.fromkeys([*a.labels, *b.labels]))
    spread = broadcastable(*(t.grouped(*([x] if x in t.labels else [] for x in labels)) for t in (a, b)))
    first, second = (
        _Term(expand(t.value, _Term(x, labels).lengths(t.labels)), t.labels) for t, x in zip((a, b), spread)
    )
    return first, second


def _contract(a: _Term, b: _Term, needed: set[str]) -> _Term:
    """The product of two terms, summed over the labels that are not `needed` later."""
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    a, b = _broadcastable(a, b)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    shared = [[label] for label in batch]
    left, right = a.grouped(*shared, rows, inner), b.grouped(*shared, inner, columns)
    product = left @ right if inner else left * right
    return _Term(reshape(product, a.lengths(batch + rows) + b.lengths(columns)), batch + rows + columns)
