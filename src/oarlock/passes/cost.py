"""Rough costs, by which a rule tells whether its right-hand side is the cheaper one.

The unit is the time of one multiply-add in a dense kernel.
"""

import math

from oarlock import ops
from oarlock.ir import Shape, Value, sizes
from oarlock.passes.rules import Decline

NO_GAIN = Decline("it would cost more than it saves")

_NOMINAL_SIZE = 256  # of every axis whose length is known only at run time
LANES = 16  # output channels are computed in whole vectors
_TRAFFIC = 24  # of reading or writing one element of a tensor that does not stay in the nearest caches
_WINOGRAD_SHARE = 1 / 3  # of the direct cost, for a 3x3 filter at stride 1


def _nominal_count(shape: Shape) -> int:
    return max(math.prod(sizes.estimate(size, _NOMINAL_SIZE) for size in shape), 1)


def elements(x: Value) -> int:
    """How many elements `x` has at the nominal sizes."""
    return _nominal_count(x.shape)


def traffic(*values: Value) -> float:
    return _TRAFFIC * sum(map(elements, values))


def conv_cost(*results: Value) -> float:
    """The arithmetic and the memory traffic of the convolutions that make `results`."""
    return sum(_arithmetic(y) + traffic(y, *y.node.inputs) for y in results)


def _arithmetic(y: Value) -> float:
    conv, (x, w, _) = y.op, y.node.inputs
    assert isinstance(conv, ops.Convolution)
    *kernel, inputs, outputs = ops.numbers(w.shape)
    pixels = _nominal_count((y if isinstance(conv, ops.Conv) else x).shape[:-1])
    direct = pixels * math.prod(kernel) * inputs * math.ceil(outputs / LANES) * LANES
    is_plain = isinstance(conv, ops.Conv) and {conv.groups, *conv.strides, *conv.dilations} == {1}
    return direct * (_WINOGRAD_SHARE if is_plain and kernel == [3, 3] else 1)
