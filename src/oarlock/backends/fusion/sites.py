"""Sites: the groups of ops that become one kernel each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from oarlock import ops
from oarlock.backends.fusion.epilogues import moved
from oarlock.backends.loopnest.evaluation import Scope
from oarlock.backends.loopnest.formulas import Formula, Given, Store
from oarlock.backends.loopnest.inlining import Inliner
from oarlock.backends.loopnest.kernel import BaseKernel
from oarlock.ir import Node, Size, Symbol, Value, compute_dtype, sizes
from oarlock.lang import Index, Val
from oarlock.passes.rounding import Rounding
from oarlock.program import View, Work

_NAMED_OPS = 6


class Writer(Protocol):
    def __call__(self, bindings: Mapping[Symbol, Index], value: Val, count: Index | None = None) -> None:
        """Finishes the anchor's `value` and stores its first `count` lanes."""


@dataclass(frozen=True, eq=False)
class Site:
    """Stores `result`, which it works out from the values in `reads`.

    An `anchor` is an op with a kernel of its own, or one that runs on the host. Everything else is pulled,
    one element at a time, into the anchor's epilogue or into plain loops.
    """

    anchor: Node | None
    result: Value
    reads: tuple[Value, ...]
    #: Where the result and the reads are. Several values may share a buffer.
    views: Mapping[Value, View]
    #: All the ops that it does, in order.
    nodes: tuple[Node, ...]
    rounding: Rounding
    #: The reshapes and transposes between the anchor and the result.
    moves: tuple[Value, ...] = ()

    @property
    def operands(self) -> tuple[View, ...]:
        return tuple(self.views[x] for x in self.anchor.inputs) if self.anchor else ()

    @property
    def may_flush(self) -> bool:
        """Whether its kernel may take denormals for zeros."""
        return self.rounding.may_flush([*self.nodes, *filter(None, [self.anchor])])

    def store(
        self,
        index: Sequence[Size],
        loops: Sequence[Symbol] = (),
        given: Mapping[Value, Formula] | None = None,
    ) -> Store:
        """The formula that writes the result's element at `index`, inside `loops`."""
        inliner = Inliner({x: self.views[x] for x in self.reads}, loops, given or {}, self.rounding)
        view, element = self.views[self.result], inliner.element(self.result, tuple(index))
        return Store(view.dtype, (element,), (view.address(index),), buffer=view.buffer)

    def writer(self, k: BaseKernel[Any], index: Sequence[Size], lane: Symbol | None) -> Writer:
        """The epilogue and store for the anchor's element at `index`, with vectors along `lane`."""
        assert self.anchor is not None
        total = Given(compute_dtype(self.anchor.output.dtype))
        store = self.store(moved(tuple(index), self.moves), given={self.anchor.output: total})

        def write(bindings: Mapping[Symbol, Index], value: Val, count: Index | None = None) -> None:
            scope = Scope(k, bindings)
            scope.lane, scope.lanes = lane if value.lanes > 1 else None, value.lanes
            scope.count = None if isinstance(count, int) and count >= value.lanes else count
            scope.values[total] = value
            scope.store(store)

        return write

    def work(self, algorithm: str, flops: Size = 0) -> Work:
        """Its line in a profile."""
        doers = [node for node in self.nodes if not isinstance(node.op, ops.IndexMap)] or self.nodes
        doers = [self.anchor, *doers] if self.anchor else doers
        names = list(dict.fromkeys(node.op.name for node in doers))
        name = "+".join(names[:_NAMED_OPS]) + "+..." * (len(names) > _NAMED_OPS)
        shown = self.anchor.inputs if self.anchor else self.reads
        can_fail = [node for node in doers if isinstance(node.op, ops.Gather)]
        touched = {node.inputs[0]: node.output for node in can_fail}  # only part of a table is read
        traffic = sizes.total(
            touched.get(x, x).type.count * x.dtype.itemsize for x in (*self.reads, self.result)
        )
        where = next((node.where for node in (*can_fail, *doers) if node.where), "")
        return Work(name, algorithm, tuple(x.type for x in shown), self.result.type, flops, traffic, where)
