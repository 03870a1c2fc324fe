"""The tables that test the ops on the CPU, again on the GPU. The tables that need Paddle are left out."""

import pytest

import oarlock
from oarlock.testing.checks import check_gradient, check_output
from tests.backend import test_dense_views
from tests.onnx_frontend.conformance import cases, listed, outcome
from tests.onnx_frontend.harness import compiled
from tests.ops import test_elementwise_ops, test_movement_ops, test_reduction_ops
from tests.ops.rows import differentiable, each

ROWS = test_elementwise_ops.EDGES | test_movement_ops.ROWS | test_reduction_ops.ROWS


@each(ROWS)
def test_outputs(case, driver):
    check_output(case.build, case.arrays, case.truth, dynamic=case.dynamic, target="cuda")


@pytest.mark.slow
@each(ROWS, differentiable)
def test_gradients(case, driver):
    check_gradient(case.build, case.arrays, dynamic=case.dynamic, target="cuda")


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in range(120)])
def test_dense_layers_take_views(seed, driver):
    test_dense_views.check(seed, target="cuda")


@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
def test_the_node_cases_of_onnx_that_pass_on_the_cpu(part, whole_driver):
    def on_gpu(model, feeds):
        return oarlock.load(model.SerializeToString(), target="cuda", cache_bytes=True).run(feeds)

    names = sorted(cases().keys() - listed(compiled).keys())[part::8]
    outcomes = {name: outcome(cases()[name], on_gpu) for name in names}
    assert {name: reason for name, (verdict, reason) in outcomes.items() if verdict != "passed"} == {}
