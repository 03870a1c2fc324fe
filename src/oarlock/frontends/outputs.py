"""A model's results as the outputs of a graph, which are tensors of one rank each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends import ranks
from oarlock.frontends.lists import Packed, TensorList
from oarlock.ir import F32, I64, DType, Value
from oarlock.ir.signature import ABSENT, RANK_OF, TABLE_OF, describes_another


def as_outputs(named: Sequence[tuple[str, Any]]) -> list[tuple[str, Value]]:
    """A tensor for each result, and then those from which `as_delivered` learns what the first stand for."""
    outputs: list[tuple[str, Value]] = []
    descriptions = []
    for name, x in named:
        if describes_another(name):
            raise Unsupported(f"the name of the output {name!r} is reserved", hint="rename it")
        y, about = _flattened(name, x)
        descriptions += [(f"{prefix}{len(outputs)}", value) for prefix, value in about.items()]
        outputs.append((name, y))
    return outputs + descriptions


def _flattened(name: str, x: Any) -> tuple[Value, dict[str, Value]]:
    if isinstance(x, Value):
        return x, {}
    cases = list(ranks.leaves(x))
    tensors = [y for y in cases if isinstance(y, Value)]
    if not any(isinstance(y, TensorList) for y in cases):
        y, rank = _in_each_case(x, lambda y: _padded(y, tensors))
        return y, {RANK_OF: rank} if None in cases or len({y.rank for y in tensors}) > 1 else {}
    if tensors:
        raise Unsupported(f"the output {name!r} is a tensor in some runs and a sequence in others")
    dtype = next((y.dtype_of_items for y in cases if y and y.dtype_of_items), F32)
    elements, table, rank = _in_each_case(x, lambda y: _packed(y, dtype))
    return elements, {TABLE_OF: table} | ({RANK_OF: rank} if None in cases else {})


def _in_each_case(x: Any, function: Callable[[Any], Sequence[Value]]) -> Sequence[Value]:
    if isinstance(x, ranks.Cases):
        return ranks.switch([x], lambda y: _in_each_case(y, function))
    return function(x)


def _padded(x: Value | None, cases: Sequence[Value]) -> list[Value]:
    """x with the highest rank of its cases, and its own."""
    rank, dtype = max((y.rank for y in cases), default=0), cases[0].dtype if cases else F32
    if x is None:
        return [ops.full([0] * rank, 0, dtype), ops.constant(ABSENT, I64)]
    return [ops.reshape(x, (1,) * (rank - x.rank) + x.shape), ops.constant(x.rank, I64)]


def _packed(x: TensorList | None, dtype: DType) -> list[Value]:
    """The elements and the table of x, and whether it is absent."""
    packed = x.pack() if x and x.dtype_of_items else Packed.empty(dtype, ())
    return [packed.elements, packed.table, ops.constant(ABSENT if x is None else 1, I64)]
