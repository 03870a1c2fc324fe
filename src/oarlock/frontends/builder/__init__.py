"""`NetBuilder`: graphs written by hand in Python, with the method names of CINN's builder."""

from collections.abc import Mapping, Sequence
from operator import index
from typing import Any

import numpy as np
import numpy.typing as npt

from oarlock import ops
from oarlock.frontends.builder.calls import require_held, require_value, signing
from oarlock.frontends.builder.elementwise import ElementwiseMethods
from oarlock.frontends.builder.layers import LayerMethods
from oarlock.frontends.builder.tensors import IndexMethods, ReductionMethods, ShapeMethods
from oarlock.importing import importing
from oarlock.ir import DTypeLike, Expr, Graph, Size, Symbol, Value, as_dtype, is_float, require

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
        with importing:
            from oarlock.frontends.paddle.registry import spelling_of

        return spelling_of(op_type).results(inputs, attrs or {})

    def constant(self, value: npt.ArrayLike, name: str = "", dtype: DTypeLike | None = None) -> Value:
        """A copy of `value`. An array keeps its dtype; Python's floats are float32 and its ints int64."""
        chosen = as_dtype(dtype) if dtype else ops.constant(value).dtype
        require_held(chosen, value)
        return ops.constant(np.array(value, chosen))

    def fill_constant(
        self, shape: Sequence[Size], value: float, name: str = "", dtype: DTypeLike | None = None
    ) -> Value:
        return ops.broadcast_to(self.constant(value, name, dtype), shape)

    def arange(
        self, start: Size | float, stop: Size | float, step: Size | float = 1, dtype: DTypeLike = "int64"
    ) -> Value:
        made = ops.arange(start, stop, step, dtype)
        if isinstance(start, Expr) or isinstance(step, Expr) or isinstance(count := made.shape[0], Expr):
            require_held(made.dtype, start, stop)
        else:
            require_held(made.dtype, [start + i * step for i in (0, 1, count - 1) if 0 <= i < count])
        return made

    def gaussian_random(
        self,
        shape: Sequence[Size],
        mean: float = 0,
        std: float = 1,
        seed: int = 0,
        dtype: DTypeLike = "float32",
    ) -> Value:
        """New numbers in every run. As in Paddle, a `seed` other than 0 gives the same ones in every run."""
        require(std >= 0, f"std={std} is negative")
        return ops.random_normal(ops.as_shape(shape), as_dtype(dtype), seed or None, mean, std)

    def uniform_random(
        self,
        shape: Sequence[Size],
        min: float = -1,
        max: float = 1,
        seed: int = 0,
        dtype: DTypeLike = "float32",
    ) -> Value:
        """From [min, max), drawn like `gaussian_random`."""
        require(is_float(as_dtype(dtype)), f"{dtype} is not a float", "use randint")
        require_held(as_dtype(dtype), [min, max])
        return ops.random_uniform(ops.as_shape(shape), as_dtype(dtype), seed or None, min, max)

    def randint(
        self, shape: Sequence[Size], min: int = 0, max: int = 0, seed: int = 0, dtype: DTypeLike = "int64"
    ) -> Value:
        """Whole numbers from [min, max), drawn like `gaussian_random`."""
        return ops.random_integers(ops.as_shape(shape), as_dtype(dtype), seed or None, index(min), index(max))
