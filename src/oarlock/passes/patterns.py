"""The left-hand sides of rewrite rules.

`P.x` stands for any value, the same one wherever it appears. `P.conv(P.x, P.w, P.b)` stands for an op on
three operands, `P.concat(*P.parts)` for one on any number, and `P.exp(P.x) * P.s` for those elementwise
functions. The annotations of a rule's parameters say what each name may match and what the rule receives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeAlias, get_args, get_origin

from oarlock import ops
from oarlock.ir import Array, Constant, Node, Op, Value

#: A value that is known before the model runs.
Const: TypeAlias = Annotated[Value, lambda x: x if isinstance(x.op, Constant) else None]
#: A constant of rank 0, as a number.
Scalar: TypeAlias = Annotated[float, lambda x: None if x.rank else ops.scalar_of(x)]
Values: TypeAlias = tuple[Value, ...]


COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum", "equal", "not_equal"})

#: What each name matched, and the nodes that the pattern spells out.
Match: TypeAlias = tuple[dict[str, Any], tuple[Node, ...]]


@dataclass(frozen=True)
class Pattern:
    name: str
    operands: tuple[Pattern, ...] | None = None
    kind: Any = Op  # the class, or union of classes, of the op
    accept: Callable[[Value], Any] | None = None
    is_starred: bool = False
    alias: str = ""

    def __call__(self, *operands: Pattern) -> Pattern:
        return replace(self, operands=operands)

    def __iter__(self) -> Iterator[Pattern]:
        yield replace(self, is_starred=True)

    def named(self, alias: str) -> Pattern:
        """The same pattern, with a name for the value that it matches."""
        return replace(self, alias=alias)

    def __add__(self, other: Pattern) -> Pattern:
        return P.add(self, other)

    def __sub__(self, other: Pattern) -> Pattern:
        return P.subtract(self, other)

    def __mul__(self, other: Pattern) -> Pattern:
        return P.multiply(self, other)

    def __truediv__(self, other: Pattern) -> Pattern:
        return P.divide(self, other)

    def constrained(self, annotations: Mapping[str, Any]) -> Pattern:
        """The pattern with the demands that a rule's annotations make of its names."""
        annotation = annotations.get(self.name)
        if self.operands is None:
            choices = (annotation, *get_args(annotation))  # it may be `Scalar | None`
            accepts = (get_args(choice)[1] for choice in choices if get_origin(choice) is Annotated)
            accept = next(accepts, None)
            return replace(self, accept=accept, kind=Constant if accept else Op)
        operands = tuple(operand.constrained(annotations) for operand in self.operands)
        return replace(self, operands=operands, kind=annotation or Op)

    def admits(self, op: Op) -> bool:
        if self.operands and self.name in ops.FUNCTIONS:
            return isinstance(op, ops.Elementwise) and op.function == self.name
        return isinstance(op, self.kind)

    def may_match(self, node: Node, depth: int = 2) -> bool:
        """It looks only at the kinds of `node` and of two levels before it, so it can be remembered."""
        if not self.admits(node.op):
            return False
        if not (depth and self.operands):
            return True
        orders = (node.inputs, node.inputs[::-1]) if self.name in COMMUTATIVE else (node.inputs,)
        return any(
            all(p.may_match(x.node, depth - 1) for p, x in zip(self.operands, order)) for order in orders
        )

    def matches(self, value: Value, match: Match) -> list[Match]:
        """Every way to extend `match` so that this pattern stands for `value`."""
        names, nodes = match
        if self.operands is None:
            found = self.accept(value) if self.accept else value
            if found is None or (self.name in names and names[self.name] != found):
                return []
            return [({**names, self.name: found}, nodes)]
        node = value.node
        if not self.admits(node.op) or names.get(self.alias, value) is not value:
            return []
        names = {**names, self.name: node.op, self.alias or self.name + "()": value}
        operands, patterns = node.inputs, self.operands
        if patterns and patterns[-1].is_starred:
            fixed = len(patterns) - 1
            names[patterns[-1].name] = operands[fixed:]
            operands, patterns = operands[:fixed], patterns[:fixed]
        if len(operands) != len(patterns):
            return []
        results = []
        for order in (operands, operands[::-1]) if self.name in COMMUTATIVE else (operands,):
            partial = [(names, (*nodes, node))]
            for pattern, operand in zip(patterns, order, strict=True):
                partial = [longer for shorter in partial for longer in pattern.matches(operand, shorter)]
            results += partial
        return results


class _Names:
    def __getattr__(self, name: str) -> Pattern:
        return Pattern(name)


P = _Names()


def array_of(x: Const) -> Array:
    assert isinstance(x.op, Constant)
    return x.op.array
