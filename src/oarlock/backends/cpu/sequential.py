"""Scans and scatters: in order along some axes, and in parallel along the others."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from oarlock import lang, ops
from oarlock.backends.accesses import loop_index, loops_of
from oarlock.backends.cpu import loops
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.tasks import TASK_WORK, Tiling
from oarlock.backends.cpu.vectors import VectorScope
from oarlock.backends.formulas import Apply, Formula, Given, Load, Store
from oarlock.backends.kernel import Kernel
from oarlock.backends.nests import Nest, volume
from oarlock.backends.program import Launch, View
from oarlock.backends.sites import Site
from oarlock.ir import Shape, Symbol, compute_dtype
from oarlock.lang.elementwise import FUNCTIONS

_ELEMENT_WORK = 8


def load(view: View, index: Shape) -> Load:
    return Load(view.dtype, sizes=(view.address(ops.broadcast_index(index, view.shape)),), buffer=view.buffer)


def store(view: View, index: Shape, value: Formula) -> Store:
    return Store(view.dtype, (value,), (view.address(index),), buffer=view.buffer)


def scan(site: Site, isa: Isa) -> Iterator[Launch]:
    op = site.result.op
    assert isinstance(op, ops.Scan)
    (x,), y = site.operands, site.views[site.result]
    along, dtype = Symbol("along", limit=x.shape[op.axis]), compute_dtype(x.dtype)
    index = ops.replaced(loop_index(x.shape), op.axis, along)
    free = [i for i in loops_of(index) if i is not along]
    lane = free[-1] if free and free[-1] is loops_of(index)[-1] else None
    width, so_far = isa.lanes(dtype), Given(dtype)
    tiling = Tiling.of(free, TASK_WORK // (_ELEMENT_WORK * along.limit), {lane: width} if lane else {})
    with Kernel(isa) as k, tiling.each_box(k) as box:
        for line in VectorScope(k, width).nested(free, box, lane):
            total = lang.register(ops.identity_of(op.combine, dtype), dtype, line.lanes)
            for scope in line.nested([along], {}):
                total.set(FUNCTIONS[op.combine](total.get(), scope.value(load(x, index))))
                scope.values[so_far] = total.get()
                scope.store(store(y, index, so_far))
    yield k.launch(tiling.count, site.work("scan"))


def scatter(site: Site, isa: Isa) -> Iterator[Launch]:
    """A copy, then the updates. Two that may hit one element are in the same task, in row-major order."""
    op = site.result.op
    assert isinstance(op, ops.Scatter)
    (x, updates, *indices), y = site.operands, site.views[site.result]
    index = loop_index(x.shape)
    if 0 not in x.shape:
        copy = Nest(tuple(loops_of(index)), store(y, index, load(x, index))).simplified()
        yield loops.launch(copy, isa, replace(site.work("loop"), name="copy"))
    if 0 in updates.shape:
        return

    index = loop_index(updates.shape)
    found = {axis: Symbol("found", limit=x.shape[axis]) for axis in op.axes}
    target = tuple(found.get(axis, i) for axis, i in enumerate(ops.broadcast_index(index, x.shape)))
    value: Formula = load(updates, index)
    if op.combine != "assign":
        value = Apply(compute_dtype(x.dtype), (load(y, target), value), function=op.combine)
    positions = {symbol: load(view, index) for symbol, view in zip(found.values(), indices, strict=True)}

    every = loops_of(index)
    free = [i for i in every if i in target]
    is_shared = (
        bool(free) and free[-1] is every[-1] and all(free[-1] not in p.symbols for p in positions.values())
    )
    lane, width = free[-1] if is_shared else None, isa.lanes(compute_dtype(x.dtype))
    room = TASK_WORK // (_ELEMENT_WORK * volume([i for i in every if i not in free]))
    tiling = Tiling.of(free, room, {lane: width} if lane else {})
    with Kernel(isa) as k, tiling.each_box(k) as box:
        for scope in VectorScope(k, width).nested(every, box, lane):
            bindings = {
                symbol: scope.checked(scope.value(p), symbol.limit) for symbol, p in positions.items()
            }
            with lang.when(lang.reduce(lang.concat([*bindings.values()]), lang.minimum) >= 0):
                scope.inner(bindings).store(store(y, target, value))
    yield k.launch(tiling.count, site.work("scatter"))
