"""The cost model: how many cycles work takes on one core.

Rewrite rules, the choice of algorithms, tiles, strips and vector loops, and the sharing of work among
threads all price their work here. Nothing is timed, so a model compiles to the same code every time.
"""

from __future__ import annotations

from typing import TypeVar, cast

from oarlock.ir import Size, sizes
from oarlock.machine.core import Core

#: Less work than this is not worth handing to another core. It takes about a microsecond.
TASK_CYCLES = 4096

#: An amount of work, and its cycles: a number, or a size that is known only at run time.
Amount = TypeVar("Amount", bound=Size)


def arithmetic(core: Core, flops: Amount) -> Amount:
    """Of dense float32 arithmetic, which keeps the FMA pipes full."""
    return _at_rate(flops, 2 * core.lanes() * core.fma_pipes)


def traffic(core: Core, size_bytes: Amount) -> Amount:
    """Of reading or writing a tensor that is too large for L2."""
    return _at_rate(size_bytes, core.l3_bytes_per_cycle)


def _at_rate(amount: Amount, per_cycle: int) -> Amount:
    return cast("Amount", sizes.ceil_div(amount, per_cycle))
