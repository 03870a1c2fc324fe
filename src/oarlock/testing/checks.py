"""Table-driven checks of a computation's outputs and gradients, over shapes, dtypes and attributes."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from oarlock.api import compile
from oarlock.frontends.builder import NetBuilder
from oarlock.ir import (
    BF16,
    F16,
    F32,
    F64,
    Array,
    DType,
    DTypeLike,
    Graph,
    Value,
    as_dtype,
    interpret,
    is_float,
    value_range,
)
from oarlock.passes.gradients import vjp

#: (a builder, a value for each input) -> the outputs.
Build: TypeAlias = Callable[..., Value | Sequence[Value]]

#: The error allowed in an element, as a share of its own size plus the mean size of all of them.
TOLERANCES: dict[DType, float] = {F64: 1e-12, F32: 1e-5, F16: 1e-3, BF16: 8e-3}

_STEP = 1e-6  # of central differences in float64: truncation and rounding both stay near 1e-10
_DIRECTIONS = 2


@dataclass(frozen=True)
class Case:
    """One row of a table: the shapes of the inputs, their dtype, and the attributes of the op."""

    shapes: Sequence[Sequence[int]]
    dtype: DTypeLike = "float32"
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def arrays(self, low: float = -1, high: float = 1, seed: int = 0) -> list[Array]:
        """Random inputs from [low, high]."""
        rng = np.random.default_rng(seed)
        return [random_array(rng, shape, self.dtype, low, high) for shape in self.shapes]

    def __str__(self) -> str:
        attributes = (f"{name}={value}" for name, value in self.attributes.items())
        return " ".join([as_dtype(self.dtype).name, *(str(list(s)) for s in self.shapes), *attributes])


def cases(
    shapes: Iterable[Sequence[Sequence[int]]],
    dtypes: Iterable[DTypeLike] = ("float32",),
    attributes: Iterable[Mapping[str, Any]] = ({},),
) -> list[Case]:
    """Every combination of a list of input shapes, a dtype and a set of attributes."""
    return [Case(*row) for row in itertools.product(shapes, dtypes, attributes)]


def random_array(
    rng: np.random.Generator, shape: Sequence[int], dtype: DTypeLike, low: float = -1, high: float = 1
) -> Array:
    """Uniform over the part of [low, high] that `dtype` can hold."""
    dtype = as_dtype(dtype)
    if is_float(dtype):
        return np.asarray(rng.uniform(low, high, shape)).astype(dtype)
    least, most = map(int, value_range(dtype))
    return np.asarray(rng.integers(max(int(low), least), min(int(high), most), shape, dtype, endpoint=True))


def assert_close(actual: Array, expected: Any, tolerance: float | None = None, what: str = "") -> None:
    """Equal shapes, and floats within `tolerance` (by default `TOLERANCES`). All else must be exact."""
    expected = np.asarray(expected)
    assert actual.shape == expected.shape, f"{what}: the shape is {actual.shape}, not {expected.shape}"
    if not is_float(actual.dtype):
        np.testing.assert_array_equal(actual, expected, what)
        return
    tolerance = TOLERANCES[actual.dtype] if tolerance is None else tolerance
    with np.errstate(over="ignore"):
        wanted = expected.astype(actual.dtype).astype(F64)
    sizes = np.abs(wanted[np.isfinite(wanted)])
    typical = (sizes / max(sizes.size, 1)).sum()
    np.testing.assert_allclose(actual.astype(F64), wanted, tolerance, tolerance * typical, err_msg=what)


def build_graph(build: Build, arrays: Sequence[Array], dynamic: Iterable[Sequence[int]] = ()) -> Graph:
    """`build` on inputs x0, x1, ... like `arrays`. `dynamic` lists, input by input, the run-time axes."""
    builder, inputs = NetBuilder("check"), []
    open_axes = dict(enumerate(dynamic))
    for i, array in enumerate(arrays):
        shape = [None if axis in open_axes.get(i, ()) else size for axis, size in enumerate(array.shape)]
        inputs.append(builder.create_input(array.dtype, shape, f"x{i}"))
    return builder.build(build(builder, *inputs))


def check_output(
    build: Build,
    arrays: Sequence[Array],
    truth: Callable[..., Any] | None = None,
    *,
    dynamic: Iterable[Sequence[int]] = (),
    tolerance: float | None = None,
    **options: Any,
) -> list[Array]:
    """The reference interpreter and the compiled graph both give what `truth` gives, or else agree.

    `truth` gets the arrays with every float as a float64. `options` go to `compile`. Returns the outputs.
    """
    graph = build_graph(build, arrays, dynamic)
    expected = reference = interpret(graph, arrays)
    if truth:
        with np.errstate(all="ignore"):
            results = truth(*_in_float64(arrays))
        expected = list(results) if isinstance(results, tuple | list) else [results]
        _assert_all_close(graph, reference, expected, tolerance, "reference")
    compiled = _run(graph, arrays, options)
    _assert_all_close(graph, compiled, expected, tolerance, "compiled")
    return compiled


def check_gradient(
    build: Build,
    arrays: Sequence[Array],
    wrt: Sequence[int] | None = None,
    *,
    dynamic: Iterable[Sequence[int]] = (),
    tolerance: float | None = None,
    seed: int = 0,
    **options: Any,
) -> None:
    """`vjp` agrees with central differences in float64, and its compiled graph with that.

    `wrt` holds the positions of the inputs to check: by default, all the floats.
    """
    (rng,) = np.random.default_rng(seed).spawn(1)  # cotangents must not be copies of inputs with that seed
    wrt = [i for i, array in enumerate(arrays) if is_float(array.dtype)] if wrt is None else wrt
    graph = build_graph(build, arrays, dynamic)
    backward = vjp(graph, [graph.input_names[i] for i in wrt])
    cotangents = [random_array(rng, y.shape, y.dtype) for y in interpret(graph, arrays)]
    point, weights = _in_float64(arrays), _in_float64(cotangents)
    expected = interpret(backward, [*point, *weights], precise=True)

    def loss(i: int, shift: Array) -> float:
        outputs = interpret(graph, [x + shift if j == i else x for j, x in enumerate(point)], precise=True)
        return sum(float(np.vdot(y, dy)) for y, dy in zip(outputs, weights, strict=True) if is_float(y.dtype))

    for i, gradient in zip(wrt, expected[len(cotangents) :], strict=True):
        assert gradient.shape == point[i].shape, f"the gradient of x{i} has the shape {gradient.shape}"
        for direction in rng.standard_normal((_DIRECTIONS, *gradient.shape)):
            measured = (loss(i, _STEP * direction) - loss(i, -_STEP * direction)) / (2 * _STEP)
            terms = gradient * direction
            slack = 1e-6 * np.abs(terms).sum() + 1e-8
            assert abs(terms.sum() - measured) <= slack, (
                f"the gradient of x{i} gives the slope {terms.sum()}, but finite differences give {measured}"
            )
    _assert_all_close(
        backward, _run(backward, [*arrays, *cotangents], options), expected, tolerance, "compiled"
    )


def _in_float64(arrays: Sequence[Array]) -> list[Array]:
    return [array.astype(F64) if is_float(array.dtype) else array for array in arrays]


def _run(graph: Graph, arrays: Sequence[Array], options: Mapping[str, Any]) -> list[Array]:
    return compile(graph, **options).run(dict(zip(graph.input_names, arrays, strict=True)))


def _assert_all_close(
    graph: Graph, actual: Sequence[Array], expected: Sequence[Any], tolerance: float | None, who: str
) -> None:
    for name, value, got, wanted in zip(graph.output_names, graph.outputs, actual, expected, strict=True):
        assert got.dtype == value.dtype, f"{who} {name} is {got.dtype}, not {value.dtype}"
        assert_close(got, wanted, tolerance, f"{who} {name}")
