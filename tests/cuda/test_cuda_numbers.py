"""The promise about numbers holds for the GPU's kernels too."""

import re
from functools import partial

import numpy as np
import pytest

import oarlock
from oarlock import ops
from oarlock.backends import llvm
from oarlock.backends.cuda.gpu import Gpu
from oarlock.ir import Graph
from tests.cuda.cases import launches
from tests.numbers.chains import CHAINS_PER_SEED, check_chains, check_named_chains
from tests.numbers.layers import Layer

on_gpu = partial(oarlock.compile, target="cuda")


def test_the_named_chains(driver):
    check_named_chains(target="cuda")


@pytest.mark.parametrize("seed", range(3))
def test_random_chains(seed, driver):
    assert check_chains(seed, target="cuda") == CHAINS_PER_SEED


@pytest.mark.parametrize(
    "name", ["stem", "depthwise", "transposed, narrow", "transposed, dilated", "transposed, depthwise"]
)
def test_an_output_depends_only_on_what_it_reads(name, driver, rng):
    layer = Layer(name, "normal", rng)
    model = on_gpu(layer.graph)
    for data in "masked", "no data, -3.4e38", "infinities", "NaN":
        layer.check(model, data, rng)


def test_float16_does_not_overflow_between_ops(driver):
    x = ops.parameter("x", "float16", [2, 2])
    model = on_gpu(Graph([x], [ops.softmax(x @ ops.transpose(x, [1, 0]) * 0.125)]))
    assert model(np.float16([[300, 0], [0, 1]]))[0].tolist() == [1, 0]


def test_the_assembler_is_given_no_leave_to_fuse_or_flush():
    """ptxas may fuse a multiplication and an addition that name no rounding mode."""
    x, gpu = ops.parameter("x", "float32", [64]), Gpu.of(90, 2)
    (launch,) = launches(Graph([x], [ops.sqrt(ops.floor(x * 0.7 - 7) / 3)]), [[64]], gpu)
    instructions = set(re.findall(r"\b(?:mul|add|div|sqrt|fma)\S*\.f32", llvm.assembly(launch.code, gpu)))
    assert instructions == {"mul.rn.f32", "add.rn.f32", "div.rn.f32", "sqrt.rn.f32"}
