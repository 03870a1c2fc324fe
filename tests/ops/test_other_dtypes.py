"""The tables of this folder again, in the dtypes that they are not written for."""

import pytest

from tests.ops import test_builder, test_movement_ops, test_reduction_ops, test_window_ops
from tests.ops.rows import DTYPES, each

ROWS = test_movement_ops.ROWS | test_reduction_ops.ROWS | test_window_ops.ROWS | test_builder.METHODS
del ROWS["resize"]  # an integer result that lies halfway may round either way


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype != "float32"])
@each(ROWS, lambda case: any(isinstance(x, list) for x in case.inputs))
def test_compiled_code_agrees_with_the_reference(case, dtype):
    case.check_in(dtype)
