"""Sites: the groups of ops that become one kernel each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from oarlock import ops
from oarlock.ir import Node, Size, Value, sizes
from oarlock.passes.rounding import Rounding
from oarlock.program import View, Work

_NAMED_OPS = 6


@dataclass(frozen=True, eq=False)
class Site:
    """Stores `result`, which it works out from the values in `reads`.

    An `anchor` is an op with a kernel of its own, or an opaque one. Everything else is pulled,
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
