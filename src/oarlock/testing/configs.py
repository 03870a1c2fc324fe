"""Paddle programs written as data: a list of ops, and a recipe for each tensor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oarlock.frontends import paddle
from oarlock.ir import Array, DTypeLike, Graph
from oarlock.testing.checks import random_array


@dataclass(frozen=True)
class TensorConfig:
    """The array that `data_gen` returns, or else a random one. The `dynamic` axes are run-time sizes."""

    shape: Sequence[int] = ()
    dtype: DTypeLike = "float32"
    data_gen: Callable[[], Any] | None = None
    dynamic: Sequence[int] = ()

    def generate(self, rng: np.random.Generator) -> Array:
        return np.asarray(self.data_gen()) if self.data_gen else random_array(rng, self.shape, self.dtype)


@dataclass(frozen=True)
class OpConfig:
    """One op, by Paddle's names for its type, slots and attributes. A slot lists variable names."""

    type: str
    inputs: Mapping[str, Sequence[str]]
    outputs: Mapping[str, Sequence[str]]
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ProgramConfig:
    ops: Sequence[OpConfig]
    weights: Mapping[str, TensorConfig]
    inputs: Mapping[str, TensorConfig]
    outputs: Sequence[str]

    def build(self, seed: int = 0) -> tuple[Graph, list[Array]]:
        """The graph that a file with this program gives, and an array for each of its inputs."""
        rng = np.random.default_rng(seed)
        weights = {name: tensor.generate(rng) for name, tensor in self.weights.items()}
        arrays = [tensor.generate(rng) for tensor in self.inputs.values()]
        inputs = [
            paddle.Variable(
                name, x.dtype, tuple(-1 if a in tensor.dynamic else n for a, n in enumerate(x.shape))
            )
            for (name, tensor), x in zip(self.inputs.items(), arrays, strict=True)
        ]
        block = paddle.Block([paddle.Operation(op.type, op.inputs, op.outputs, op.attrs) for op in self.ops])
        program = paddle.Program(block, inputs, [(name, name) for name in self.outputs])
        return paddle.to_graph(program, weights), arrays
