"""What the dense kernels share: the op that stands for one in a graph, and the sharing out of its work."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from oarlock import lang
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.epilogues import moved
from oarlock.backends.formulas import Given, Store
from oarlock.backends.kernel import Kernel
from oarlock.backends.program import Buffer
from oarlock.backends.sites import Site
from oarlock.ir import (
    I64,
    Graph,
    Input,
    Op,
    Shape,
    Size,
    Symbol,
    TensorType,
    Value,
    interpret,
    sizes,
    unravel,
)
from oarlock.lang import Index, Ptr, Val, register, while_loop
from oarlock.ops import constant

Bindings: TypeAlias = Mapping[Symbol, Index]

#: A coordinate and its limit: something is inside when 0 <= coordinate < limit for each of its bounds.
Bound: TypeAlias = tuple[Size, Size]

CACHE_LINE_BYTES = 64
_MOST_PACKING_OPS = 64
TASK_CYCLES = 8192  # less work than this is not worth handing to another core


class Dense(Op):
    """A convolution or matrix product with its algorithm chosen and its weights packed."""

    result: TensorType
    flops: Size  # of the textbook algorithm

    def infer(self, *operands: TensorType) -> TensorType:
        return self.result

    @property
    def algorithm(self) -> str:
        raise NotImplementedError

    def needs_unit_stride(self, position: int) -> bool:
        """Whether the last axis of that operand must be contiguous."""
        return True

    def emit(self, k: Kernel, isa: Isa, site: Site) -> Size:
        """Write the whole kernel, and return the number of its tasks."""
        raise NotImplementedError


def counter(name: str, limit: Size) -> Symbol:
    """A loop index in [0, limit)."""
    return Symbol(name, 0, limit)


def digits(position: Size, shape: Sequence[Size]) -> Shape:
    """`unravel`, with a plain 0 for each axis of size 1."""
    moving = iter(unravel(position, [size for size in shape if size != 1]))
    return tuple(0 if size == 1 else next(moving) for size in shape)


def precomputed(x: Value) -> Value:
    """Worked out now if it follows from constants alone. Otherwise it is worked out on every run."""
    pending, seen = [x], 0
    while pending:
        node = pending.pop().node
        if (
            isinstance(node.op, Input | Dense)
            or node.op.on_host
            or node.op.symbols
            or seen > _MOST_PACKING_OPS
        ):
            return x
        pending, seen = [*pending, *node.inputs], seen + 1
    return constant(interpret(Graph([], [x]), [])[0]) if seen > 1 else x


def memo(k: Kernel) -> Ptr:
    """A word that is 0 at a worker's first call in a launch, and lasts until its next. Ask before all scratch."""
    assert k.scratch_bytes == 0
    return k.pointer(Buffer(I64, 1, private=True))


def epilogue(site: Site, index: Shape) -> Store:
    """The formula that stores the element at `index` of the site's anchor or, without one, of its result."""
    given = {site.anchor.output: Given(site.anchor.output.dtype)} if site.anchor else {}
    return site.store(moved(index, site.moves), given=given)


def is_inside(k: Kernel, bounds: Sequence[Bound], bindings: Bindings) -> Val | bool:
    inside: Val | bool = True
    for at, limit in bounds:
        inside = is_below(k.index(at, bindings), k.size(limit)) & inside
    return inside


def is_below(at: Index, limit: Index) -> Val | bool:
    """0 <= at < limit, in one comparison."""
    if isinstance(at, int) and isinstance(limit, int):
        return 0 <= at < limit
    return lang.cast(lang.as_val(at, lang.i64), lang.u64) < lang.cast(lang.as_val(limit, lang.i64), lang.u64)


def split_index(k: Kernel, position: Index, shape: Shape) -> list[Index]:
    """The row-major index at `position`."""
    whole = counter("position", sizes.product(shape))
    return [k.index(digit, {whole: position}) for digit in digits(whole, shape)]


class Tasks:
    """Units of work in rows of `length`, grouped into tasks of about `TASK_CYCLES`."""

    def __init__(self, rows: Size, length: Size, unit_cycles: Size) -> None:
        self.length = length
        self.units = rows * length
        self.grain = sizes.ceil_div(TASK_CYCLES, sizes.maximum(unit_cycles, 1))
        self.count = sizes.minimum(self.units, sizes.maximum(self.units // self.grain, 1))

    @contextmanager
    def runs(self, k: Kernel) -> Iterator[tuple[Index, Index, Index]]:
        """A loop over the kernel's share as (row, begin, end): neighbouring units stay together."""
        grain, length = k.size(self.grain), k.size(self.length)
        last = lang.where(k.end == k.size(self.count), k.size(self.units), k.end * grain)
        unit = register(k.begin * grain)
        with while_loop(lambda: unit.get() < last):
            row, begin = lang.divide_index(unit.get(), length)
            end = lang.minimum(length, begin + last - unit.get())
            unit.set(unit.get() + end - begin)
            yield row, begin, end
