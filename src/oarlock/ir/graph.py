"""A graph: the nodes that some outputs need, in an order in which they can run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from operator import attrgetter
from typing import TypeAlias

from oarlock.errors import GraphError
from oarlock.ir.caching import cached_property
from oarlock.ir.dtypes import Array
from oarlock.ir.guards import Guard, located, require
from oarlock.ir.nodes import Input, Node, Op, Value
from oarlock.ir.printer import format_graph
from oarlock.ir.signature import Signature
from oarlock.ir.sizes import Size, Symbol, substitute, symbols_of

#: (a node of the old graph, its copy on the new operands) -> what replaces it, or None for the copy.
Visitor: TypeAlias = Callable[[Node, Node], Sequence[Value] | None]

#: Whether the nodes being made replace those of a graph.
is_rewriting: ContextVar[bool] = ContextVar("is_rewriting", default=False)


class Graph:
    """An immutable function from tensors to tensors. As an op's attribute it is a region of an if or while.

    A region takes the outer values that it uses as inputs, but may mention outer sizes freely. The
    node that gives a size from data its value belongs to any graph that mentions that size. It is the one in
    `binders` if those are given, and else `Symbol.binder`.

    A model's graph may have `state`. Its last inputs then start as those arrays, and in each later run are
    what its last outputs were in the run before.
    """

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        output_names: Sequence[str] = (),
        *,
        name: str = "graph",
        metadata: Mapping[str, str] | None = None,
        guards: Iterable[Guard] = (),
        binders: Mapping[Symbol, Node] | None = None,
        state: Sequence[Array] = (),
        signature: Signature | None = None,
    ) -> None:
        self.name = name
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.output_names = tuple(output_names) or tuple(f"output_{i}" for i in range(len(outputs)))
        self.metadata = dict(metadata or {})
        self.state = tuple(state)
        self.signature = signature

        binder = attrgetter("binder") if binders is None else binders.get

        def needs(symbols: Iterable[Symbol]) -> Iterator[Node]:
            return filter(None, map(binder, sorted(symbols, key=attrgetter("serial"))))

        guards = tuple(guards)
        roots = [value.node for value in (*self.inputs, *self.outputs)]
        roots += needs(symbol for guard in guards for symbol in guard.symbols)

        def needed_by(node: Node) -> list[Node]:
            makers = [x.node for x in node.inputs]
            return [*makers, *needs(node.op.symbols)] if node.op.symbols else makers

        self.nodes = in_order(roots, needed_by)
        self.guards = tuple(
            dict.fromkeys([*guards, *(guard for node in self.nodes for guard in node.guards)])
        )
        for node in self.nodes[len(self.inputs) :]:
            if isinstance(node.op, Input):
                raise GraphError(
                    f"the outputs depend on {node.op.label!r}, which is not an input of this graph"
                )

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(value.op.attributes["label"] for value in self.inputs)

    @cached_property
    def users(self) -> Mapping[Value, list[Node]]:
        """The nodes that read each value, once for each operand. Being an output is not counted."""
        users: dict[Value, list[Node]] = {value: [] for node in self.nodes for value in node.outputs}
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        return users

    @cached_property
    def binders(self) -> Mapping[Symbol, Node]:
        """For each size that comes from data, the node that gives it its value."""
        return {symbol: node for node in self.nodes for symbol in node.op.binds}

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The sizes that come from the inputs or from an enclosing graph."""
        mentioned = [node.op.symbols for node in self.nodes] + [guard.symbols for guard in self.guards]
        return frozenset[Symbol]().union(*mentioned).difference(self.binders)

    def rebuild(self, visit: Visitor | None = None, sizes: dict[Symbol, Size] | None = None) -> Graph:
        """A copy with `sizes` substituted, in which `visit` may replace each node in turn.

        A visitor that replaces a node which binds sizes by one that does not adds their values to `sizes`.
        """
        sizes = {} if sizes is None else sizes
        new: dict[Value, Value] = {}
        binders: dict[Symbol, Node] = {}
        for old in self.nodes:
            op, operands = old.op.substitute(sizes), tuple([new[value] for value in old.inputs])
            node = old if op is old.op and operands == old.inputs else Node(op, operands, old.where, like=old)
            results = None
            if visit:
                token = is_rewriting.set(True)
                try:
                    with located(old.where):
                        results = visit(old, node)
                finally:
                    is_rewriting.reset(token)
            results = results or node.outputs
            new.update(zip(old.outputs, results, strict=True))
            if op.binds:
                binder = results[0].node if results[0].op.binds == op.binds else node
                binders.update(dict.fromkeys(op.binds, binder))
        guards = [guard.substitute(sizes).check() for guard in self.guards] if sizes else self.guards
        return Graph(
            [new[value] for value in self.inputs],
            [new[value] for value in self.outputs],
            self.output_names,
            name=self.name,
            metadata=self.metadata,
            guards=[guard for guard in guards if guard.symbols],
            binders=binders,
            state=self.state,
            signature=self.signature,
        )

    def substitute(self, sizes: Mapping[Symbol, Size]) -> Graph:
        """The graph for these sizes. Shape rules run again, so a size that is now 1 may broadcast."""
        own = {guard for node in self.nodes for guard in node.guards}
        inherited = [guard for guard in self.guards if guard not in own]
        bare = Graph(self.inputs, self.outputs, self.output_names, name=self.name, binders=self.binders)
        bare.metadata, bare.state, bare.guards = self.metadata, self.state, tuple(inherited)
        bare.signature = self.signature

        def visit(old: Node, new: Node) -> None:
            new.serial = old.serial  # `_require_unread` goes by the order in which the model made them
            for before, after in zip(old.outputs, new.outputs, strict=True):
                for size, actual in zip(before.shape, after.shape, strict=True):
                    if actual != 1 and substitute(size, sizes) == 1:
                        self._require_unread(size, old)

        return bare.rebuild(visit, dict(sizes))

    def _require_unread(self, size: Size, broadcast: Node) -> None:
        """Refuses a later op that mentions `size`, which has turned out to be 1 and to broadcast.

        The shape rule gave the result that size, so the op may mean the operand's length or the result's.
        """
        later = (node for node in self.nodes[len(self.inputs) :] if node.serial > broadcast.serial)
        require(
            not any(node.op.symbols & symbols_of([size]) for node in later),
            f"{size} is 1 and would broadcast in {broadcast.op.name}, but later ops depend on that size",
            "declare the axis with size 1, or pass it at its full length",
        )

    def __str__(self) -> str:
        return format_graph(self)


def regions(op: Op) -> dict[str, Graph]:
    """The op's attributes that are graphs."""
    return {name: value for name, value in op.attributes.items() if isinstance(value, Graph)}


def ancestors(values: Iterable[Value]) -> tuple[Node, ...]:
    """The nodes that make `values`, and all that those are made from, operands first."""
    return in_order((value.node for value in values), lambda node: [x.node for x in node.inputs])


def in_order(roots: Iterable[Node], needs: Callable[[Node], list[Node]]) -> tuple[Node, ...]:
    """Depth first, so that a value is made shortly before it is used. No recursion: graphs are deep."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        for needed in stack[-1][1]:
            if needed not in seen:
                seen.add(needed)
                stack.append((needed, iter(needs(needed))))
                break
        else:
            if node := stack.pop()[0]:
                order.append(node)
    return tuple(order)
