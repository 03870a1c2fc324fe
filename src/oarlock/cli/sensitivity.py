"""How far rounding alone can move a model's outputs for one input.

Engines sum in other orders, and approximate elementary functions differently. So the reference is run with a
little noise in just those results. Where that moves an output far, as when two scores tie for a place, no two
engines need agree.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from oarlock import ops
from oarlock.cli.graphs import rebuilt_within
from oarlock.ir import (
    BF16,
    Array,
    Constant,
    DType,
    Graph,
    Node,
    Op,
    TensorType,
    Value,
    compute_dtype,
    is_float,
)

_ULPS = 8  # some more than a long sum is off by, so that a few runs meet the ties that an engine has met
_STEPS = {"floor", "ceil", "trunc", "rint", "sign", "floor_divide", "mod", "fmod"}
#: Engines compute these to an absolute error, which near 0 is a large relative one.
_SATURATING = {"sigmoid", "tanh", "erf"}
_APPROXIMATED = set(
    "exp expm1 log log1p power cbrt sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh "
    "softmax standardize".split()
)


class Noise(Op):
    """Adds errors of these standard deviations. Whole numbers, such as zeros and counts, stay exact."""

    generator: np.random.Generator
    relative: float = 0
    of_typical: float = 0  # relative to the tensor's root mean square, as for a sum whose terms cancel
    absolute: float = 0

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        finite = x[np.isfinite(x)]
        typical = np.sqrt(np.square(finite, dtype=np.float64).sum() / max(finite.size, 1))
        deviation = self.relative * np.abs(x) + float(self.of_typical * typical + self.absolute)
        return np.where(
            x == np.rint(x), x, x + deviation * self.generator.standard_normal(x.shape, np.float32)
        )


def with_noise(graph: Graph, precision: str) -> Graph:
    """The graph with other noise in each run. The series of runs is always the same."""
    generator = np.random.default_rng(0)

    def visit(old: Node, new: Node) -> Sequence[Value] | None:
        if len(new.outputs) != 1 or not is_float((y := new.outputs[0]).dtype):
            return None
        op, error = new.op, _error(y.dtype)
        if op.dense:
            return [Noise(generator, of_typical=_error(BF16) if precision == "bf16" else error)(y)]
        if op.name in _SATURATING:
            return [Noise(generator, relative=error, absolute=_epsilon(compute_dtype(y.dtype)))(y)]
        if op.name in _APPROXIMATED or op.attributes.get("combine") in ("add", "multiply"):
            return [Noise(generator, relative=error)(y)]
        return None

    return rebuilt_within(graph, visit)


def _epsilon(dtype: DType) -> float:
    return float(np.spacing(dtype.type(1)))


def _error(dtype: DType) -> float:
    return max(_ULPS * _epsilon(compute_dtype(dtype)), _epsilon(dtype) / 2)


def before_choices(graph: Graph) -> Graph:
    """The graph up to the floats that it sorts, compares or rounds. Up to the first, no tie can matter."""

    def chooses(node: Node) -> bool:
        is_discrete = not all(is_float(y.dtype) for y in node.outputs)
        return is_discrete or node.op.name in _STEPS or isinstance(node.op, ops.Suppression)

    operands = (x for node in filter(chooses, graph.nodes) for x in node.inputs)
    floats = dict.fromkeys(x for x in operands if is_float(x.dtype) and not isinstance(x.op, Constant))
    return Graph(graph.inputs, list(floats))
