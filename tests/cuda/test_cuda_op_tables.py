"""The tables that test the ops on the CPU, again on the GPU. The tables that need Paddle are left out."""

import pytest

from oarlock.testing.checks import check_gradient, check_output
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
