"""Recognises sites that differ from earlier ones only in their buffers, to write each kernel once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from oarlock.backends.fusion.accesses import is_immediate
from oarlock.backends.fusion.sites import Site
from oarlock.ir import Constant, Size, Value
from oarlock.program import Buffer, Launch


class Repeats:
    def __init__(self) -> None:
        self._written: dict[Hashable, tuple[list[Buffer], list[Launch]]] = {}

    def launches(self, sites: Sequence[Site], write: Callable[[], Iterable[Launch]]) -> list[Launch]:
        """What `write` gives for these sites. It must depend on no more of them than their outline holds."""
        outline = _Outline(sites)
        buffers = list(outline.buffers)
        if not (earlier := self._written.get(outline.key)):
            self._written[outline.key] = buffers, (launches := list(write()))
            return launches
        new, where = dict(zip(earlier[0], buffers, strict=True)), sites[0].work("").where

        def renewed(argument: Size | Buffer) -> Size | Buffer:
            """A buffer that no site names is a temporary between its launches."""
            return new.setdefault(argument, replace(argument)) if isinstance(argument, Buffer) else argument

        return [
            replace(old, arguments=tuple(map(renewed, old.arguments)), work=replace(old.work, where=where))
            for old in earlier[1]
        ]


class _Outline:
    """Some sites, with a number in place of each value and buffer."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.buffers: dict[Buffer, int] = {}
        self._values: dict[Value, int] = {}
        self.key = (
            tuple(map(self._site, sites)),
            tuple(map(_value, self._values)),
            *map(_buffer, self.buffers),
        )

    def _numbers(self, values: Iterable[Value | None]) -> tuple[int, ...]:
        return tuple([self._values.setdefault(x, len(self._values)) if x else -1 for x in values])

    def _site(self, site: Site) -> Hashable:
        nodes = [
            (node.op, self._numbers([*node.inputs, *node.outputs, site.rounding.fused_product(node)]))
            for node in filter(None, [site.anchor, *site.nodes])
            if not isinstance(node.op, Constant)
        ]
        views = [
            (self.buffers.setdefault(view.buffer, len(self.buffers)), view.shape, view.strides, view.offset)
            for view in site.views.values()
        ]
        edges = map(self._numbers, ([site.result], site.reads, site.views, site.moves))
        return bool(site.anchor), site.may_flush, *edges, tuple(nodes), tuple(views)


def _value(x: Value) -> Hashable:
    """A single number is written into a kernel's text."""
    if isinstance(x.op, Constant):
        return x.type, x.op.array.flat[:1].tobytes() if is_immediate(x) else "constant"
    return x.type


def _buffer(buffer: Buffer) -> Hashable:
    return buffer.dtype, buffer.count, buffer.private, buffer.data is None
