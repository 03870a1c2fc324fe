"""Applies rules to a graph until none fires, and merges equal nodes on the way."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from oarlock.errors import GraphError
from oarlock.ir import Constant, Graph, Input, Node, Size, Symbol, Value, regions
from oarlock.ir.graph import in_order
from oarlock.ir.verifier import BrokenGraph, check_signature
from oarlock.passes.rounding import Rounding
from oarlock.passes.rules import Decline, Outcome, Rule, RuleIndex

T = TypeVar("T")

_MOST_SWEEPS = 64  # real models take two or three; rules that undo each other never finish
_DEEPEST = 24  # rewrites of rewrites; what is deeper waits for the next sweep
_SMALL_CONSTANT = 256  # elements; larger constants are not compared


@dataclass(frozen=True)
class Event:
    """A firing, numbered from 1, or a refusal with its reason."""

    rule: str
    node: str
    where: str
    number: int | None = None
    reason: str = ""

    def __str__(self) -> str:
        verdict = f"declined: {self.reason}" if self.number is None else f"fired (#{self.number})"
        return f"{self.rule} at {self.where or self.node} {verdict}"


@dataclass
class Trace:
    """Counts firings across stages, adds events to `log`, and allows no more than `limit` firings."""

    log: list[Event] | None = None
    limit: int | None = None
    firings: int = 0
    latest: str = ""

    def record(self, rule: Rule, node: Node, refusal: Decline | None = None) -> None:
        if not refusal:
            self.firings += 1
            self.latest = rule.name
        if self.log is not None:
            number, reason = (None, refusal.reason) if refusal else (self.firings, "")
            self.log.append(Event(rule.name, repr(node), node.where, number, reason))


def rewrite(graph: Graph, rules: Iterable[Rule], trace: Trace | None = None) -> Graph:
    """The graph, and its regions, after `rules` have fired wherever they can. Earlier rules go first."""
    index, trace = RuleIndex(rules), trace or Trace()
    undecided: dict[Node, list[Rule]] = {}
    for _ in range(_MOST_SWEEPS):
        before = trace.firings
        sweep = Sweep(graph, index, trace, undecided)
        graph = graph.rebuild(sweep.visit, sweep.sizes)
        undecided = {node: undecided[node] for node in graph.nodes if node in undecided}
        if trace.firings == before and not sweep.has_merged:
            return graph
    warnings.warn(f"{trace.latest} keeps firing on {graph.name!r}: does another rule undo it?", stacklevel=2)
    return graph


class Sweep:
    """One walk from inputs to outputs. What a rule builds is rewritten at once, so a chain folds in one walk.

    The count of each new value's readers is exact throughout: it includes those still to be visited.

    A node never changes. So a rule that had nothing to say of it, and asked nothing about the graph around
    it, is not tried on it again. `undecided` holds the other rules for each node, from sweep to sweep.
    """

    node: Node
    _original: Node | None
    _has_asked: bool
    _visited: Node

    def __init__(
        self, graph: Graph, rules: RuleIndex, trace: Trace, undecided: dict[Node, list[Rule]]
    ) -> None:
        self.graph, self.rules, self.trace, self._undecided = graph, rules, trace, undecided
        self.sizes: dict[Symbol, Size] = {}
        self.has_merged = False
        self._demand = Counter([*(x for node in graph.nodes for x in node.inputs), *graph.outputs])
        self._readers: Counter[Value] = Counter()
        self._live: dict[Node, Node] = {}  # each with the node of the old graph that it came from
        self._inexact_firings = 0
        self._results: dict[object, Sequence[Value]] = {}
        self._analyses: dict[object, Any] = {}

    def objection_to_regrouping(self, *values: Value) -> Decline | None:
        rounding = self.analysis(Rounding)
        if all(rounding.is_loose(self._live.get(value.node, self._visited)) for value in values):
            return None
        return Decline("a change in rounding is not known to be harmless here")

    @property
    def original(self) -> Node | None:
        self._has_asked = True
        return self._original

    def readers(self, value: Value) -> int:
        self._has_asked = True
        return self._readers[value]

    def analysis(self, analyse: Callable[[Graph], T]) -> T:
        self._has_asked = True
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self.graph)
        result: T = self._analyses[analyse]
        return result

    def visit(self, old: Node, node: Node) -> Sequence[Value]:
        self._visited = old
        if node.op.opaque and (inner := regions(node.op)):
            rewritten = {name: rewrite(region, self.rules.all, self.trace) for name, region in inner.items()}
            node = Node(node.op.replace(**rewritten), node.inputs)
        for before, value in zip(old.outputs, node.outputs, strict=True):
            self._readers[value] += self._demand[before]
        return self._settle(node, old, _DEEPEST)

    def _settle(self, node: Node, original: Node | None, depth: int) -> Sequence[Value]:
        """What `node` becomes. Its readers, and its own reading of its operands, are already counted."""
        key, inexact_firings = _identity(node), self._inexact_firings
        results = self._results.get(key)
        if results and all(value.node in self._live for value in results):
            if results[0].node is not node:
                self.has_merged |= bool(original and node.inputs)
                self.sizes.update(zip(node.op.binds, results[0].op.binds, strict=False))
                self._redirect(node, results)
        elif depth and (results := self._fire(node, original)):
            results = self._adopt(node, results, depth - 1)
        else:
            results = node.outputs
            self._live[node] = self._visited
        if self._inexact_firings == inexact_firings:  # or else an equal node may have stricter readers
            self._results[key] = results
        return results

    def _fire(self, node: Node, original: Node | None) -> Sequence[Value] | None:
        if self.trace.firings == self.trace.limit or isinstance(node.op, (Input, Constant)):
            return None
        self.node, self._original = node, original
        rules, undecided = self._undecided.get(node), []
        for rule in self.rules.candidates(node) if rules is None else rules:
            self._has_asked = False
            try:
                outcome = _checked(rule.apply(self), node)
            except (GraphError, BrokenGraph) as fault:
                raise BrokenGraph(f"{rule.name} broke {self.graph.name!r} at {node}: {fault}") from fault
            if isinstance(outcome, Decline):
                self.trace.record(rule, node, outcome)
            elif outcome:
                self.trace.record(rule, node)
                self._inexact_firings += not rule.exact
                return outcome
            if outcome or self._has_asked:
                undecided.append(rule)
        self._undecided[node] = undecided
        return None

    def _adopt(self, node: Node, results: Sequence[Value], depth: int) -> Sequence[Value]:
        """Put what a rule built in place of `node`, and rewrite it in turn."""

        def unseen(values: Iterable[Value]) -> list[Node]:
            return [value.node for value in values if value.node not in self._live]

        built = in_order(unseen(results), lambda node: unseen(node.inputs))
        self._readers.update(value for node in built for value in node.inputs)
        self._redirect(node, results)
        new: dict[Value, Value] = {}
        for draft in built:
            copy = draft.with_operands(new)
            for before, value in zip(draft.outputs, copy.outputs, strict=True):
                self._readers[value] = self._readers.pop(before, 0)
            new.update(zip(draft.outputs, self._settle(copy, None, depth), strict=True))
        return [new.get(value, value) for value in results]

    def _redirect(self, node: Node, results: Sequence[Value]) -> None:
        """Hand the readers of `node` to `results`, and forget whatever only `node` needed."""
        for before, value in zip(node.outputs, results, strict=True):
            self._readers[value] += self._readers.pop(before, 0)
        dead = [node]
        while dead:
            for value in dead.pop().inputs:
                self._readers[value] -= 1
                source = value.node
                is_needed = source.op.binds or isinstance(source.op, Input)
                if not (is_needed or any(self._readers[output] for output in source.outputs)):
                    self._live.pop(source, None)
                    dead.append(source)


def _checked(outcome: Outcome, node: Node) -> Sequence[Value] | Decline | None:
    if outcome is None or isinstance(outcome, Decline):
        return outcome
    results = (outcome,) if isinstance(outcome, Value) else tuple(outcome)
    check_signature(results, node.outputs)
    return results


def _identity(node: Node) -> object:
    """Equal for nodes that compute the same thing."""
    if isinstance(node.op, Constant) and (array := node.op.array).size <= _SMALL_CONSTANT:
        return array.dtype, array.shape, array.tobytes()
    if own := node.op.binds:  # equal but for the names that they give to sizes
        return type(node.op), *(a for a in node.op.attributes.values() if a not in (own, *own)), node.inputs
    return node.op, node.inputs
