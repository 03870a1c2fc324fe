"""How a site's result gets into memory: as a formula, and as the code that finishes an anchor's sums."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from oarlock.backends.fusion.epilogues import moved
from oarlock.backends.fusion.sites import Site
from oarlock.backends.loopnest.formulas import Formula, Given, Store
from oarlock.backends.loopnest.inlining import Inliner
from oarlock.backends.loopnest.kernel import BaseKernel
from oarlock.backends.loopnest.scope import Scope
from oarlock.ir import Size, Symbol, compute_dtype
from oarlock.lang import Index, Val


class Writer(Protocol):
    def __call__(self, bindings: Mapping[Symbol, Index], value: Val, count: Index | None = None) -> None:
        """Finishes the anchor's `value` and stores its first `count` lanes."""


def site_store(
    site: Site, index: Sequence[Size], total: Formula | None = None, loops: Sequence[Symbol] = ()
) -> Store:
    """The formula that finishes and stores one element, inside `loops`.

    `index` is that of the anchor's element, which `total` stands for; or, without an anchor, the result's.
    """
    given = {site.anchor.output: total or Given(site.anchor.output.dtype)} if site.anchor else {}
    inliner = Inliner({x: site.views[x] for x in site.reads}, loops, given, site.rounding)
    view, place = site.views[site.result], moved(tuple(index), site.moves)
    element = inliner.element(site.result, place)
    return Store(view.dtype, (element,), (view.address(place),), buffer=view.buffer)


def writer(k: BaseKernel[Any], site: Site, index: Sequence[Size], lane: Symbol | None) -> Writer:
    """The epilogue and store for the anchor's element at `index`, with vectors along `lane`."""
    assert site.anchor is not None
    total = Given(compute_dtype(site.anchor.output.dtype))
    store = site_store(site, index, total)

    def write(bindings: Mapping[Symbol, Index], value: Val, count: Index | None = None) -> None:
        scope = Scope(k, bindings)
        scope.lane, scope.lanes = lane if value.lanes > 1 else None, value.lanes
        scope.count = None if isinstance(count, int) and count >= value.lanes else count
        scope.values[total] = value
        scope.store(store)

    return write
