"""A rewrite rule: a named equation between a pattern and what a function builds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar, get_type_hints

from oarlock.ir import Graph, Node, Op, Size, Symbol, Value
from oarlock.ir.guards import located
from oarlock.ops import Elementwise
from oarlock.passes.patterns import Match, Pattern

T = TypeVar("T")


@dataclass(frozen=True)
class Decline:
    """The pattern matched, but the equation does not hold here or would not pay."""

    reason: str


#: A rule returns None where there is nothing to explain, because the graph is not of its form after all.
Outcome: TypeAlias = Value | Sequence[Value] | Decline | None


class Context(Protocol):
    """Where a rule is being tried. A rule that has a parameter `context` receives it."""

    node: Node
    #: A rule that replaces a node which binds sizes adds their values here.
    sizes: dict[Symbol, Size]

    @property
    def original(self) -> Node | None:
        """The node of the graph being swept that `node` is a copy of; None if a rule has just built it."""

    def objection_to_regrouping(self, *values: Value) -> Decline | None:
        """An objection unless a change in the rounding of each of `values` is known to be harmless."""

    def readers(self, value: Value) -> int:
        """How many operands and graph outputs `value` is."""

    def analysis(self, analyse: Callable[[Graph], T]) -> T:
        """`analyse` of the graph being swept, worked out once."""


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    patterns: tuple[Pattern, ...]
    build: Callable[..., Outcome] = field(repr=False)
    parameters: tuple[str, ...]
    exact: bool
    shared: bool

    def apply(self, context: Context) -> Outcome:
        """What replaces `context.node`, or the reason why nothing does."""
        root, refusal = context.node.outputs[0], None
        for pattern in self.patterns:
            for match in pattern.matches(root, ({"context": context}, ())):
                outcome = self._objection(match, context) or self._built(match)
                if isinstance(outcome, Decline):
                    refusal = refusal or outcome
                elif outcome is not None:
                    return outcome
        return refusal

    def _built(self, match: Match) -> Outcome:
        """A layer keeps its place in the model's file, by which profiles and recipes name it."""
        layer = next((node for node in match[1] if node.op.dense), None)
        with located(layer.where) if layer else nullcontext():
            return self.build(*map(match[0].get, self.parameters))

    def _objection(self, match: Match, context: Context) -> Decline | None:
        if not self.exact and (objection := context.objection_to_regrouping(context.node.outputs[0])):
            return objection
        if not self.shared and len(match[1]) > 1:
            nodes = dict.fromkeys(match[1])
            operands = [value for node in nodes for value in node.inputs]
            for node in list(nodes)[1:]:
                if any(context.readers(value) > operands.count(value) for value in node.outputs):
                    return Decline(f"the result of {node.op.name} is also used elsewhere")
        return None


def rule(
    *patterns: Pattern, exact: bool = True, shared: bool = False
) -> Callable[[Callable[..., Any]], Rule]:
    """Make a rule of a function that builds the right-hand side from what one of `patterns` matched.

    A rule that is not `exact` may change rounding and the sign of a zero, and fires only where that is
    harmless to its result. If it takes apart an addition inside the pattern, it asks `context` about that.
    Unless it is `shared`, it fires only if nothing else needs the values inside the pattern, as they would
    then be computed twice. A parameter that the matching pattern does not name is None.
    """

    def make(build: Callable[..., Any]) -> Rule:
        annotations = get_type_hints(build, include_extras=True)
        parameters = build.__code__.co_varnames[: build.__code__.co_argcount]
        constrained = tuple(pattern.constrained(annotations) for pattern in patterns)
        return Rule(build.__name__, constrained, build, parameters, exact, shared)

    return make


class RuleIndex:
    """Finds the few rules that are worth trying on a node."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.all = tuple(rules)
        self._by_kinds: dict[object, list[Rule]] = {}

    def candidates(self, node: Node) -> list[Rule]:
        kinds = _kind(node.op), *[_kinds(x.node) for x in node.inputs]
        if kinds not in self._by_kinds:
            self._by_kinds[kinds] = [
                rule for rule in self.all if any(pattern.may_match(node) for pattern in rule.patterns)
            ]
        return self._by_kinds[kinds]


def _kinds(node: Node) -> object:
    return _kind(node.op), *[_kind(x.op) for x in node.inputs]


def _kind(op: Op) -> object:
    return op.function if isinstance(op, Elementwise) else type(op)
