"""Finds softmax(f(q @ k.T)) @ v in a graph, for any elementwise f, however the file has spelled it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from oarlock import ops
from oarlock.backends.cpu.attention.op import Attention
from oarlock.ir import F32, Constant, Graph, Node, Shape, Value
from oarlock.passes.movement import with_rank
from oarlock.passes.rounding import wild_factor

_MOST_STEPS = 8


class _Link(NamedTuple):
    """An op between the product and the softmax, and which of its operands the scores are."""

    node: Node
    position: int

    @property
    def others(self) -> list[Value]:
        return [x for position, x in enumerate(self.node.inputs) if position != self.position]


def with_attention(graph: Graph, needs_cache: bool) -> Graph:
    """With `needs_cache`, attention that has as many keys as queries stays as it is."""
    if not any(isinstance(node.op, ops.Softmax) for node in graph.nodes):
        return graph
    return graph.rebuild(_Recogniser(graph, needs_cache).visit)


class _Recogniser:
    def __init__(self, graph: Graph, needs_cache: bool) -> None:
        self._needs_cache = needs_cache
        self._readers = Counter([*(x for node in graph.nodes for x in node.inputs), *graph.outputs])
        self._as_floats = cache(lambda mask: ops.cast(mask, F32))  # layers share a mask

    def visit(self, old: Node, node: Node) -> Sequence[Value] | None:
        for before, value in zip(old.outputs, node.outputs, strict=True):
            self._readers[value] = self._readers[before]
        y = self._attention(node.output, *node.inputs) if isinstance(node.op, ops.MatMul) else None
        return None if y is None else [ops.reshape(y, node.output.shape)]

    def _attention(self, y: Value, weights: Value, v: Value) -> Value | None:
        softmax, zeroes_nan = self._softmax(weights)
        if not (softmax and isinstance(softmax.op, ops.Softmax) and softmax.op.axis == weights.rank - 1):
            return None
        if not (found := self._scores(softmax.inputs[0], _MOST_STEPS)):
            return None
        product, way = found
        links = [link for link in way if not isinstance(link.node.op, ops.Reshape)]
        q, keys = product.inputs
        k, factors = _without_factors(ops.swap_axes(keys, -1, -2))
        are_weights = any(isinstance(x.op, Constant) for x in (keys, v))
        has_heads = all(isinstance(n, int) and n > 0 for n in (k.shape[-1], v.shape[-1]))
        if are_weights or not has_heads or (self._needs_cache and q.shape[-2] == k.shape[-2]):
            return None
        leading = y.shape[:-2]
        if (
            links != way
        ):  # a file may merge the batch with the heads for the products, and part them for a mask
            masked = {link.node.output.shape[:-2] for link in links if any(x.rank for x in link.others)}
            if len(masked) != 1 or _is_spread(weights.shape[:-2], leading):
                return None
            (leading,), stacks = masked, [(q, product.output), (k, product.output), (v, y)]
            q, k, v = (_restacked(x, result.shape[:-2], leading) for x, result in stacks)
        leading = leading or (1,)
        q, k, v = (with_rank(x, len(leading) + 2) for x in (q, k, v))
        steps = [("multiply", 0, 2)] * len(factors)
        steps += [(link.node.op.name, link.position, len(link.node.inputs)) for link in links]
        others = [*factors, *(self._as_floats(x) for link in links for x in link.others)]
        result = weights.type.with_shape([*leading, *y.shape[-2:]])
        flops = 2 * weights.type.count * (k.shape[-1] + v.shape[-1])
        op = Attention(result, flops, tuple(steps), softmax.op.floor, zeroes_nan)
        return op(q, _ungrouped(k), _ungrouped(v), *others)

    def _softmax(self, weights: Value) -> tuple[Node | None, bool]:
        """The op behind the weights, and whether it is followed by where(isnan(p), 0, p)."""
        if weights.dtype != F32 or self._readers[weights] != 1:
            return None, False
        if not isinstance(weights.op, ops.Where):
            return weights.node, False
        is_nan, zero, p = weights.node.inputs
        tests_p = is_nan.op.name == "not_equal" and is_nan.node.inputs == (p, p)
        is_private = self._readers[p] == 3 and self._readers[is_nan] == 1
        return p.node if tests_p and is_private and ops.scalar_of(zero) == 0 else None, True

    def _scores(self, x: Value, most_steps: int) -> tuple[Node, list[_Link]] | None:
        """The product that `x` follows from element by element, if nothing else reads what is on the way."""
        if x.dtype != F32 or self._readers[x] != 1 or not most_steps:
            return None
        if isinstance(x.op, ops.MatMul):
            return x.node, []
        for position, operand in enumerate(x.node.inputs):
            is_step = isinstance(x.op, ops.Elementwise | ops.Where) and not _is_spread(operand.shape, x.shape)
            keeps_matrices = isinstance(x.op, ops.Reshape) and operand.shape[-2:] == x.shape[-2:]
            if (is_step or keeps_matrices) and (found := self._scores(operand, most_steps - 1)):
                return found[0], [*found[1], _Link(x.node, position)]
        return None


def _without_factors(k: Value) -> tuple[Value, list[Value]]:
    """The keys before they are turned and scaled, which would copy them, and the numbers that scale them."""
    axes, factors = tuple(range(k.rank)), []
    while True:
        if isinstance(k.op, ops.Transpose):
            axes, k = tuple(k.op.axes[axis] for axis in axes), k.node.inputs[0]
        elif k.op.name == "multiply" and _is_plain_factor(k.node.inputs[1]):
            k, factor = k.node.inputs
            factors.append(factor)
        else:
            return k if axes == tuple(range(k.rank)) else ops.transpose(k, axes), factors


def _is_plain_factor(x: Value) -> bool:
    return isinstance(x.op, Constant) and not x.rank and not wild_factor(x)


def _is_spread(shape: Shape, to: Shape) -> bool:
    """Whether broadcasting repeats anything. Other sizes that differ are equal by a guard."""
    return [size == 1 for size in shape] != [size == 1 for size in to]


def _restacked(x: Value, own: Shape, leading: Shape) -> Value:
    """Matrices that broadcast to the leading axes `own`, with `leading` in their place."""
    return ops.reshape(ops.broadcast_to(x, [*own, *x.shape[-2:]]), [*leading, *x.shape[-2:]])


def _ungrouped(x: Value) -> Value:
    """x[..., heads, keys, depth] without the copies that give each query head of a group its own."""
    source = x.node.inputs[0] if isinstance(x.op, ops.Reshape | ops.Repeat | ops.Broadcast) else x
    if isinstance(x.op, ops.Repeat | ops.Broadcast) and source.rank == x.rank:
        return source if source.shape == ops.replaced(x.shape, x.rank - 3, source.shape[-3]) else x
    if isinstance(x.op, ops.Reshape) and isinstance(source.op, ops.Broadcast) and source.rank == x.rank + 1:
        (single,), heads = source.node.inputs, source.shape[-4]
        if single.shape == (*x.shape[:-3], heads, 1, *x.shape[-2:]) and source.shape[:-4] == x.shape[:-3]:
            return ops.reshape(single, ops.replaced(x.shape, x.rank - 3, heads))
    return x
