"""Decides which values get memory, and where. All others are worked out inside the kernels that read them.

One sweep from the outputs back to the inputs hands each value the `Use`s that kernels make of it. A value
stays out of memory if that does not make anyone compute one of its elements twice.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from oarlock import ops
from oarlock.backends import views
from oarlock.backends.accesses import INLINABLE, IRREGULAR, Access, accesses, loop_index, loops_of
from oarlock.backends.epilogues import find_epilogues
from oarlock.backends.inlining import is_immediate
from oarlock.backends.program import View
from oarlock.ir import Constant, Graph, Input, Node, Op, Shape, Size, Symbol, Value, sizes
from oarlock.ir.sizes import FloorDiv

# Limits that keep formulas shallow and kernels quick to compile.
_DEEPEST = 32
_MOST_OPS = 96
_MOST_USES = 8
_MOST_INLINED_PARTS = 4
_MOST_RESHUFFLES = 2
#: A value that loads nothing is computed wherever it is needed, if it takes at most this many ops.
_FREE_OPS = 8
#: One kernel makes all the passes over a row, unless there are too few rows to keep the cores busy.
_ENOUGH_ROWS, _LONG_ROW = 8, 1 << 15


@dataclass(frozen=True)
class Anchors:
    """The ops for which a target has kernels that take epilogues."""

    types: tuple[type[Op], ...] = ()
    needs_unit_stride: Callable[[Node, int], bool] = lambda node, position: False


@dataclass(frozen=True)
class Use:
    """The kernel that stores `root` needs a value at `index`, and again at each step of `repeats`."""

    root: Value
    index: Shape
    repeats: frozenset[Size] = frozenset()
    is_guarded: bool = False


@dataclass(frozen=True)
class Path:
    """The worst of the ways that lead from a root to a use."""

    depth: int = 0
    reshuffles: int = 0
    #: The symbols of the folds that it lies in.
    folded: frozenset[Symbol] = frozenset()

    def joined(self, other: Path) -> Path:
        depth, reshuffles = max(self.depth, other.depth), max(self.reshuffles, other.reshuffles)
        return Path(depth, reshuffles, self.folded | other.folded)


class Fusion:
    """The decisions for one graph."""

    def __init__(self, graph: Graph, anchors: Anchors) -> None:
        self.anchors = anchors
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        found = find_epilogues(graph, anchors.types, self.order)
        #: By the value that each ends in.
        self.epilogues = {epilogue.values[-1]: epilogue for epilogue in found}
        #: Where the values that have memory of their own are.
        self.places = {output: View.allocate(output.type) for output in graph.outputs}
        #: The values that are in place once their operands are: concatenations, and some reshapes.
        self.assembled: set[Value] = set()
        #: The copies that complete a concatenation.
        self.copies: dict[Value, list[Value]] = defaultdict(list)
        #: The index maps that are to be views of their operands.
        self.viewed: set[Value] = set()

        self._in_epilogue = {value for epilogue in found for value in epilogue.values[:-1]}
        self._bound_at = {symbol: self.order[node] for node in graph.nodes for symbol in node.op.binds}
        self._uses: dict[Value, dict[Use, Path]] = defaultdict(dict)
        self._wanted: dict[Value, bool] = {}  # as a view; and whether with unit stride
        self._loops: dict[Value, list[Symbol]] = {}
        self._rows: dict[Value, frozenset[Size]] = {}
        self._ops: Counter[Value] = Counter()
        self._cost: dict[Value, float] = {}
        self._follows_reduction: set[Value] = set()
        self._strided: dict[Value, View] = {}

        for node in graph.nodes:
            self._survey(node)
        for node in reversed(graph.nodes):
            self._decide(node)

    def _survey(self, node: Node) -> None:
        """What can be said of a value from its operands."""
        op = node.op
        if len(node.outputs) != 1:
            return
        value = node.output
        if is_immediate(value):
            self._cost[value] = 0
        elif isinstance(op, (ops.Iota, ops.SizeTensor, ops.IndexMap, *ops.POINTWISE)):
            own = len(op.elements) if isinstance(op, ops.SizeTensor) else 1
            self._cost[value] = own + sum(self._cost.get(x, math.inf) for x in node.inputs)
        if isinstance(op, ops.Reduce) or (
            isinstance(op, (*ops.POINTWISE, ops.Reshape))
            and any(x in self._follows_reduction and x.type.count == value.type.count for x in node.inputs)
        ):
            self._follows_reduction.add(value)

    def _decide(self, node: Node) -> None:
        if isinstance(node.op, Input | Constant):
            return
        if not isinstance(node.op, INLINABLE):
            for position, x in enumerate(node.inputs):
                is_anchor = isinstance(node.op, self.anchors.types)
                self._want(x, is_anchor and self.anchors.needs_unit_stride(node, position))
            for value in node.outputs:
                if value not in self._in_epilogue:
                    self.places.setdefault(value, View.allocate(value.type))
            return
        value = node.output
        uses = self._uses.pop(value, {})
        is_stored = value in self.places or value in self.epilogues
        if not is_stored and value not in self._wanted and self._inlines(value, uses):
            for use, path in uses.items():
                self._pull(node, use, path)
        elif not is_stored and not any(_scrambles(value, use) for use in uses) and self._is_view(value):
            self.viewed.add(value)
            self._want(node.inputs[0], False)
        else:
            self._store(value)

    def _want(self, value: Value, unit_stride: bool) -> None:
        self._wanted[value] = unit_stride or self._wanted.get(value, False)

    def _is_view(self, value: Value) -> bool:
        """Whether strides can express it, supposing that its source turns out to be row-major."""
        if not isinstance(value.op, ops.IndexMap):
            return False
        chain = [value]
        while chain[-1] not in self._strided and isinstance(chain[-1].op, ops.IndexMap):
            chain.append(chain[-1].node.inputs[0])
        source = chain.pop()
        view = self._strided.setdefault(source, View.allocate(source.type))
        for link in reversed(chain):
            view = self._strided[link] = views.mapped(link.op, view, link.shape) or View.allocate(link.type)
        is_affine = view.buffer is self._strided[value.node.inputs[0]].buffer
        return is_affine and (views.has_unit_stride(view) or not self._wanted.get(value))

    def _inlines(self, value: Value, uses: dict[Use, Path]) -> bool:
        op = value.op
        if not uses or value in self._in_epilogue or self._cost.get(value, math.inf) <= _FREE_OPS:
            return True
        if any(path.depth > _DEEPEST or self._ops[use.root] > _MOST_OPS for use, path in uses.items()):
            return False
        if any(_scrambles(value, use) for use in uses):
            return False
        if isinstance(op, ops.IndexMap):
            return len(uses) <= _MOST_USES and all(p.reshuffles <= _MOST_RESHUFFLES for p in uses.values())
        if len(uses) > 1:
            return False
        ((use, path),) = uses.items()
        has_loops = use.root not in self.epilogues and not use.is_guarded
        if isinstance(op, ops.Reduce | ops.Pool):
            return has_loops and (self._joins_rows(value, use, path) if use.repeats else not path.folded)
        if isinstance(op, ops.Concat):
            parts = value.node.inputs
            return len(parts) <= _MOST_INLINED_PARTS and not any(part in self.epilogues for part in parts)
        if not use.repeats or isinstance(op, ops.Pad):
            return True
        is_hoisted = value.type.count == 1 or (value in self._follows_reduction and _is_row(use, path))
        return has_loops and is_hoisted

    def _joins_rows(self, value: Value, use: Use, path: Path) -> bool:
        """Whether a reduction is repeated along just the row that it reduces, as in softmax."""
        if not (isinstance(value.op, ops.Reduce) and _is_row(use, path)):
            return False
        (access,) = accesses(value.node, use.index, self._loops[use.root])
        rows, length = value.type.count, sizes.product(symbol.limit for symbol in access.over)
        is_short = isinstance(length, int) and length < _LONG_ROW
        if use.repeats != set(access.over) or not (
            is_short or not isinstance(rows, int) or rows >= _ENOUGH_ROWS
        ):
            return False
        return self._rows.setdefault(use.root, use.repeats) == use.repeats

    def _pull(self, node: Node, use: Use, path: Path) -> None:
        """Passes a use of `node` on to its operands."""
        self._ops[use.root] += 1
        for access in accesses(node, use.index, self._loops[use.root]):
            repeats = use.repeats.difference(access.over) | access.repeats
            is_guarded = use.is_guarded or bool(access.margins) or IRREGULAR in access.repeats
            reshuffles = path.reshuffles + (isinstance(node.op, ops.Reshape) and _divides(access, use))
            longer = Path(path.depth + 1, reshuffles, path.folded.union(access.over))
            uses, passed = self._uses[access.value], Use(use.root, access.index, repeats, is_guarded)
            uses[passed] = longer.joined(uses.get(passed, longer))

    def _store(self, value: Value) -> None:
        view = self.places.setdefault(value, View.allocate(value.type))
        if isinstance(value.op, ops.Concat):
            self._assemble(value, value.op.axis, view)
        elif not self._moves_operand_into(value, view):
            self._start_kernel(value)

    def _start_kernel(self, root: Value) -> None:
        index = loop_index(root.shape)
        self._loops[root] = loops_of(index)
        self._pull(root.node, Use(root, index), Path())

    def _assemble(self, value: Value, axis: int, view: View) -> None:
        """Each part's producer writes straight into its slice, if it can."""
        self.assembled.add(value)
        start: Size = 0
        for part in value.node.inputs:
            place = views.part_of(view, axis, start, part.shape)
            start += part.shape[axis]
            if not self._place(part, place):
                copy = copy_of(part)
                self.copies[value].append(copy)
                self.places[copy] = place
                self._start_kernel(copy)

    def _moves_operand_into(self, value: Value, view: View) -> bool:
        """A reshape or transpose is free if its operand can be written where its elements belong."""
        if (undo := views.inverse(value)) is None:
            return False
        (x,) = value.node.inputs
        place = views.mapped(undo, view, x.shape)
        if place and views.is_written_in_order(place) and self._place(x, place):
            self.assembled.add(value)
        return value in self.assembled

    def _place(self, value: Value, view: View) -> bool:
        if value in self.places or isinstance(value.op, Input | Constant) or value.op.on_host:
            return False
        needed = sizes.symbols_of((view.buffer.count, view.offset, *view.strides))
        if any(self._bound_at.get(symbol, -1) > self.order[value.node] for symbol in needed):
            return False
        self.places[value] = view
        return True


def copy_of(value: Value) -> Value:
    return Node(ops.Reshape(value.shape), [value], value.node.where).output


def _is_row(use: Use, path: Path) -> bool:
    """Whether it is only repeated by whole loops, outside of which it can be worked out."""
    free = sizes.symbols_of(use.index)
    are_loops = all(isinstance(i, Symbol) and i is not IRREGULAR for i in use.repeats)
    return are_loops and free.isdisjoint(use.repeats | path.folded)


def _scrambles(value: Value, use: Use) -> bool:
    """Whether inlining it would have vectors gathered lane by lane, which costs more than another pass."""
    op, length = value.op, value.shape[-1] if value.rank else 1
    turns = (
        isinstance(op, ops.Transpose)
        and value.node.inputs[0].shape[-1] != 1
        and op.axes[-1] != value.rank - 1
    )
    if length == 1 or not (turns or isinstance(op, ops.Pad | ops.Concat)):
        return False
    atoms = (atom for monomial in sizes.terms_of(use.index[-1]) for atom in monomial)
    return any(isinstance(atom, FloorDiv) and not isinstance(atom.left, Symbol) for atom in atoms)


def _divides(access: Access, use: Use) -> bool:
    """Whether a reshape has to split an index into digits."""
    return len(set(access.index) - set(use.index) - {0}) > 1
