"""`NetBuilder`: graphs written by hand in Python, with the method names of CINN's builder."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from oarlock import ops
from oarlock.frontends.builder.calls import require_value, signing
from oarlock.frontends.builder.elementwise import ElementwiseMethods
from oarlock.frontends.builder.layers import LayerMethods
from oarlock.frontends.builder.tensors import IndexMethods, ReductionMethods, ShapeMethods
from oarlock.frontends.paddle.registry import spelling_of
from oarlock.ir import DTypeLike, Graph, Size, Symbol, Value, as_dtype, is_float, require, value_range

__all__ = ["NetBuilder"]


@signing
class NetBuilder(ElementwiseMethods, ShapeMethods, IndexMethods, ReductionMethods, LayerMethods):
    """Collects a graph's inputs. Its methods, and Python's operators, make new values from them."""

    def __init__(self, name: str = "net") -> None:
        self._name = name
        self._inputs: dict[str, Value] = {}
        self._symbols: dict[str, Symbol] = {}

    def name(self) -> str:
        return self._name

    def create_input(self, type: DTypeLike, shape: Sequence[Size | str | None], id_hint: str = "") -> Value:
        """The graph's next input, named `id_hint`.

        A size that is None, -1 or a name is known only at run time. Axes with one name have one size.
        """
        name = id_hint or f"input_{len(self._inputs)}"
        require(name not in self._inputs, f"there is already an input named {name!r}")
        sizes = [self._size(size, f"{name}.shape[{axis}]") for axis, size in enumerate(shape)]
        self._inputs[name] = ops.parameter(name, type, sizes)
        return self._inputs[name]

    def _size(self, size: Size | str | None, place: str) -> Size:
        if isinstance(size, str):
            return self._symbols.setdefault(size, Symbol(size))
        if size is None or size == -1:
            return Symbol(place)
        (checked,) = ops.as_shape([size])
        is_valid = isinstance(checked, Symbol) or (isinstance(checked, int) and checked >= 0)
        require(is_valid, f"{place} is {size}", "a size is a whole number from 0 up, a name, or None")
        return checked

    def build(self, outputs: Value | Sequence[Value] | Mapping[str, Value]) -> Graph:
        """The graph from all the inputs so far to `outputs`. A mapping gives them names."""
        names = list(outputs) if isinstance(outputs, Mapping) else []
        values = outputs.values() if isinstance(outputs, Mapping) else outputs
        listed = [values] if isinstance(values, Value) else list(values)
        require(listed, "a graph needs at least one output")
        for value in listed:
            require_value(value, "an output")
        return Graph(list(self._inputs.values()), listed, names, name=self._name)

    def append_instruction(
        self, op_type: str, inputs: Mapping[str, Value | list[Value]], attrs: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Any of Paddle's ops, by the names of its legacy format: the contents of its output slots."""
        return spelling_of(op_type).results(inputs, attrs or {})

    def constant(self, value: npt.ArrayLike, name: str = "", dtype: DTypeLike | None = None) -> Value:
        """A copy of `value`. An array keeps its dtype; Python's floats are float32 and its ints int64."""
        return ops.constant(np.array(value, as_dtype(dtype)) if dtype else copy.deepcopy(value))

    def fill_constant(
        self, shape: Sequence[Size], value: float, name: str = "", dtype: DTypeLike | None = None
    ) -> Value:
        return ops.broadcast_to(self.constant(value, name, dtype), shape)

    def arange(
        self, start: Size | float, stop: Size | float, step: Size | float = 1, dtype: DTypeLike = "int64"
    ) -> Value:
        return ops.arange(start, stop, step, dtype)

    def gaussian_random(
        self,
        shape: Sequence[int],
        mean: float = 0,
        std: float = 1,
        seed: int = 0,
        dtype: DTypeLike = "float32",
    ) -> Value:
        """A constant that is drawn now. Seed 0 draws other numbers at each call."""
        return ops.constant(_generator(seed).normal(mean, std, shape), dtype)

    def uniform_random(
        self,
        shape: Sequence[int],
        min: float = -1,
        max: float = 1,
        seed: int = 0,
        dtype: DTypeLike = "float32",
    ) -> Value:
        """A constant that is drawn now. Seed 0 draws other numbers at each call."""
        require(is_float(as_dtype(dtype)), f"{dtype} is not a float", "use randint")
        return ops.constant(_generator(seed).uniform(min, max, shape), dtype)

    def randint(
        self, shape: Sequence[int], min: int = 0, max: int = 0, seed: int = 0, dtype: DTypeLike = "int64"
    ) -> Value:
        """A constant that is drawn now from [min, max). Seed 0 draws other numbers at each call."""
        low, high = value_range(as_dtype(dtype))
        require(low <= min < max <= high + 1, f"[{min}, {max}) is not a range of {dtype}")
        return ops.constant(_generator(seed).integers(min, max, shape), dtype)


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(seed or None)
