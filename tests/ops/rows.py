"""A row of the tables in this folder, and the checks that every row gets."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest

import oarlock
from oarlock.ir import F32, as_dtype, interpret, is_float
from oarlock.testing.checks import TOLERANCES, assert_close, build_graph, check_gradient, check_output

NAN, INF = np.nan, np.inf
FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8"]
DTYPES = ["bool", *INTEGERS, *FLOATS]


def f32(*numbers):
    return np.array(numbers, np.float32)


def i64(*numbers):
    return np.array(numbers, np.int64)


@dataclass
class Row:
    """function(*values) should equal truth(*arrays). An input is an array, or the shape of a random one."""

    function: object
    truth: object
    inputs: tuple
    fixed: tuple = ()  # the axes that cannot be run-time sizes
    smooth: bool = True  # whether finite differences work at the inputs
    builder: bool = False  # whether `function` takes the builder first

    def build(self, builder, *values):
        return self.function(builder, *values) if self.builder else self.function(*values)

    @property
    def arrays(self):
        rng = np.random.default_rng(0)
        return [
            np.asarray(rng.uniform(-2, 2, x), np.float32) if isinstance(x, list) else x for x in self.inputs
        ]

    @property
    def dynamic(self):
        """Every axis of the first input that may be a run-time size."""
        shape = self.arrays[0].shape if self.inputs else ()
        return [[axis for axis, n in enumerate(shape) if axis not in self.fixed and n != 1]]

    def check(self):
        """With fixed sizes on the reference, and with run-time sizes on both it and the machine."""
        outputs = check_output(self.build, self.arrays, self.truth, dynamic=self.dynamic)
        static = interpret(build_graph(self.build, self.arrays), self.arrays)
        for a, b in zip(static, outputs, strict=True):
            assert_close(a, b)

    def check_in(self, dtype):
        """The machine agrees with the reference on random inputs of another dtype."""
        arrays = [
            (x if is_float(as_dtype(dtype)) else 3 * x)
            .astype(np.int8 if dtype == "uint8" else dtype)
            .view(dtype)
            if isinstance(given, list)
            else x
            for given, x in zip(self.inputs, self.arrays, strict=True)
        ]
        check_output(self.build, arrays, tolerance=2 * TOLERANCES.get(as_dtype(dtype), TOLERANCES[F32]))

    def check_gradient(self):
        check_gradient(self.build, self.arrays, dynamic=self.dynamic)

    def check_small_sizes(self):
        """Wherever NumPy has an answer for a first input with an axis of 0 or 1, one graph gives it."""
        graph = build_graph(self.build, self.arrays, self.dynamic)
        model, (first, *others), compared = oarlock.compile(graph), self.arrays, 0
        for axis, size in itertools.product(self.dynamic[0], (0, 1)):
            arrays = [first.take(range(size), axis), *others]
            try:
                expected = self.truth(*arrays)
            except (ValueError, IndexError):
                continue
            for results in (interpret(graph, arrays), model.run(arrays)):
                for a, b in zip(results, expected if len(results) > 1 else [expected], strict=True):
                    assert_close(a, b, what=f"axis {axis} of size {size}")
            compared += 1
        assert compared


def row(function, truth, *inputs, **options):
    return Row(function, truth, inputs, **options)


def each(table, keep=lambda row: True):
    return pytest.mark.parametrize("case", [pytest.param(r, id=name) for name, r in table.items() if keep(r)])


def differentiable(case):
    return case.smooth and any(is_float(x.dtype) for x in case.arrays)


def resizable(case):
    return len(case.inputs) == 1 and case.dynamic[0]
