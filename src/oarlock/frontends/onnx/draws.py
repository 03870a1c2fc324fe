"""Seeded random ops. Each goes on to new numbers whenever it is run, so its seed is joined by counters."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from onnx import NodeProto

from oarlock import ops
from oarlock.ir import Value

#: The number of runs so far, which is the model's state, and the trip of each enclosing loop.
counters: ContextVar[tuple[Value, ...]] = ContextVar("counters", default=())


def is_seeded(node: NodeProto) -> bool:
    may_draw = node.op_type != "Dropout" or len(node.input) > 2
    return may_draw and any(attribute.name == "seed" for attribute in node.attribute)


@contextmanager
def in_trip(trip: Value) -> Iterator[None]:
    token = counters.set((*counters.get(), trip))
    try:
        yield
    finally:
        counters.reset(token)


def key(seed: float | None) -> Value | None:
    return None if seed is None else ops.random_key(int(np.float64(seed).view(np.uint64)), *counters.get())
