"""Loops that read along one axis and write along another, a square tile at a time."""

from __future__ import annotations

from collections.abc import Sequence

from oarlock import lang
from oarlock.backends.cpu.loops.lane_choice import Vectorization
from oarlock.backends.cpu.loops.vector_scope import VectorScope, known_divisor
from oarlock.backends.cpu.tasks import Box
from oarlock.backends.loopnest.formulas import Load, Store
from oarlock.ir import Symbol
from oarlock.ir.sizes import slope
from oarlock.lang import Index, Ptr, Val


def transposed(rows: Sequence[Val]) -> list[Val]:
    """A square of vectors mirrored: swap its off-diagonal halves, then those of each quarter, and so on."""
    rows, n = list(rows), len(rows)
    block = n // 2
    while block:
        upper = [n + lane - block if lane & block else lane for lane in range(n)]
        lower = [n + lane if lane & block else lane + block for lane in range(n)]
        for r in (r for r in range(n) if not r & block):
            a, b = rows[r], rows[r + block]
            rows[r], rows[r + block] = lang.shuffle(a, b, upper), lang.shuffle(a, b, lower)
        block //= 2
    return rows


def emit_tiles(scope: VectorScope, store: Store, choice: Vectorization, box: Box, is_aligned: bool) -> None:
    """The two innermost loops. Each tile of a strided operand is turned in registers and set aside."""
    lane, across, n = choice.lane, choice.across, choice.width
    assert lane is not None and across is not None
    ranges = {i: box.get(i) or (0, scope.k.size(i.limit)) for i in (lane, across)}

    def taken(i: Symbol, first: Index) -> Index:
        is_whole = known_divisor(i.limit) % n == 0 and (is_aligned or i not in box)
        return n if is_whole else lang.minimum(ranges[i][1] - first, n)

    with lang.loop(*ranges[lane], n) as i, lang.loop(*ranges[across], n) as j:
        columns, rows = taken(lane, i), taken(across, j)
        corner = scope.inner({lane: i, across: j})
        tiles = {load: _turned_tile(corner, load, lane, columns, rows, n) for load in choice.transposed}
        with lang.loop(rows, is_hot=True) as row:
            line = scope.inner({across: j + row})

            def write(first: Index, lanes: int, count: Index | None) -> None:
                inner = line.along(lane, i + first, lanes, count)
                inner.values.update({load: tile.load(row * n + first, lanes) for load, tile in tiles.items()})
                inner.store(store)

            if isinstance(columns, int) or scope.has_masks:
                write(0, n, columns)
            else:
                with lang.when(columns == n):
                    write(0, n, None)
                with lang.otherwise(), lang.loop(columns) as column:
                    write(column, 1, None)


def _turned_tile(corner: VectorScope, load: Load, lane: Symbol, columns: Index, rows: Index, n: int) -> Ptr:
    """tile[row, column] = the operand at (lane + column, across + row)."""
    tile = lang.stack_array(load.dtype, n * n)
    first, stride = corner.start(load), corner.first(slope(load.address, lane) or 0)

    def turn(count: Index | None) -> None:
        lines = [first.load(lang.minimum(column, columns - 1) * stride, n, count) for column in range(n)]
        for row, line in enumerate(transposed(lines)):
            tile.store(row * n, line)

    if isinstance(rows, int) or corner.has_masks:
        turn(rows)
    else:
        with lang.when(rows == n):
            turn(None)
        with lang.otherwise(), lang.loop(rows) as row, lang.loop(columns) as column:
            tile[row * n + column] = first[column * stride + row]
    return tile
