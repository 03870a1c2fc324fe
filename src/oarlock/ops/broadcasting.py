"""Broadcasting where only the run tells which sizes are 1.

A shape rule takes two sizes that are not both numbers to be equal. So before an op broadcasts, an operand
whose size may be 1 where the other's is not goes through `Expand`, which steps along that axis by 0 or by 1.
"""

import math
from collections.abc import Iterable, Sequence

from oarlock.importing import importing
from oarlock.ir import (
    Array,
    Shape,
    Size,
    Symbol,
    TensorType,
    Value,
    require,
    require_at_least,
    require_equal,
    sizes,
)
from oarlock.ir.graph import is_rewriting
from oarlock.ops.axes import as_shape, numbers, replaced
from oarlock.ops.reshaping import Broadcast, IndexMap, broadcast_to, full
from oarlock.ops.sources import iota


class Expand(IndexMap):
    """`Broadcast` within one rank, of axes that each have either length 1 or the result's."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        message = f"it does not broadcast to {list(self.shape)}"
        require(x.rank == len(self.shape), message)
        for size, target in zip(x.shape, self.shape, strict=True):
            require_at_least(target, 0, "a size cannot be negative")
            require_equal(size + (target - size) * sizes.one_if_equal(size, 1), target, message)
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        return Broadcast(numbers(self.shape)).reference(x)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        with importing:
            from oarlock.ops.indexing import scatter

        for axis, (size, target) in enumerate(zip(x.shape, self.shape, strict=True)):
            if size != target:
                zeros = full(replaced(dy.shape, axis, size), 0, dy.dtype)
                dy = scatter(zeros, iota(target) * sizes.one_if_positive(size - 1), dy, axis, "add")
        return (dy,)

    def source(self, index: Shape, x: Shape) -> Shape:
        axes = zip(index, x, self.shape, strict=True)
        return tuple(i if size == target else i * sizes.one_if_positive(size - 1) for i, size, target in axes)


def expand(x: Value, shape: Iterable[Size]) -> Value:
    """`broadcast_to`, also along the axes that turn out to be 1."""
    target = as_shape(shape)
    if x.rank <= len(target):
        axes = zip(x.shape, target[len(target) - x.rank :], strict=True)
        x = _expanded(x, [wanted if _may_repeat(size, wanted) else size for size, wanted in axes])
    return broadcast_to(x, target)


def broadcastable(*operands: Value, matrices: bool = False) -> Sequence[Value]:
    """The operands, expanded so that a shape rule can tell how they broadcast. `matrices` keep two axes."""
    if is_rewriting.get():  # the sizes that meet in a graph are already guarded to be equal
        return operands
    shapes = [list(x.shape) for x in operands]
    for axis in range(-max(map(len, shapes)), -2 if matrices else 0):
        met = [(x, shape) for x, shape in zip(operands, shapes) if x.rank >= -axis and shape[axis] != 1]
        if len(lengths := dict.fromkeys(shape[axis] for _, shape in met)) < 2:
            continue
        may_repeat = [
            any(_may_repeat(shape[axis], n) and not _is_taken_as_equal(x, axis, n) for n in lengths)
            for x, shape in met
        ]
        full_lengths = (shape[axis] for (_, shape), may in zip(met, may_repeat) if not may)
        result = next(full_lengths, None)
        result = broadcast_size(*lengths) if result is None else result
        for (_, shape), may in zip(met, may_repeat):
            shape[axis] = result if may else shape[axis]
    return list(map(_expanded, operands, shapes))


def broadcast_size(*lengths: Size) -> Size:
    """The length to which axes of these lengths broadcast, if they do."""
    result, *others = lengths
    for n in others:
        if _may_repeat(result, n):  # 0 and 1 give 0
            result = sizes.minimum(sizes.maximum(result, n), result * n) if _may_repeat(n, result) else n
    return result


def _expanded(x: Value, shape: Sequence[Size]) -> Value:
    return x if tuple(shape) == x.shape else Expand(tuple(shape))(x)


def _may_repeat(size: Size, other: Size) -> bool:
    """Whether `size` can be 1 while `other` is not."""
    if isinstance(size, int):
        return size == 1 != other
    step = math.gcd(*(c for monomial, c in size.terms.items() if monomial))
    if (size.terms.get((), 0) - 1) % step or sizes.is_nonnegative(size - 2):
        return False
    is_within = size.symbols <= sizes.symbols_of([other])
    if is_within and isinstance(size, sizes.Atom) and _at_one(other, size) == 1:
        return False
    return not sizes.broadcast_from(other) <= sizes.broadcast_from(size) and _up_to_two(size) != _up_to_two(
        other
    )


def _at_one(size: Size, atom: sizes.Atom) -> Size:
    return sizes.evaluate(size, {**{s: s for s in atom.symbols}, atom: 1})


def _up_to_two(size: Size) -> Size:
    """min(size, 2), in the same form for x[:512] as for x."""
    parts = (size.left, size.right) if isinstance(size, sizes.Min) else (size, 2)
    return sizes.minimum(*(sizes.minimum(part, 2) for part in parts))


def _is_taken_as_equal(x: Value, axis: int, other: Size) -> bool:
    """Whether x is left as it is on `axis`, under a guard, and the rare input that fails it gets a variant.

    That is so if a file names both sizes alike. It is also so for a dense layer's result, which would lose
    its fused epilogue, if only the least of inputs could make it 1, as on the levels of a feature pyramid.
    """
    size = x.shape[axis]
    own, others = sizes.symbols_of([size]), sizes.symbols_of([other])
    if not all(symbol.is_declared for symbol in own | others):
        return False
    namesakes = {symbol.name: symbol for symbol in others}
    renamed = {symbol: namesakes[symbol.name] for symbol in own if symbol.name in namesakes}
    is_alike = len(renamed) == len(own) and sizes.substitute(size, renamed) == other
    is_unrelated = len(own) == 1 and own.isdisjoint(others) and (others or isinstance(size, Symbol))
    if not is_alike and (is_unrelated or not x.node.follows_layer):
        return False
    # Both are long for long inputs, unlike a slice of one row.
    return min(sizes.estimate(n, sizes.LARGEST_SIZE) for n in (size, other)) >= 2
