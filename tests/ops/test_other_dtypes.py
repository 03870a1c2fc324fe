"""The tables of this folder again, in the dtypes that they are not written for."""

import pytest

from oarlock.errors import GraphError
from tests.ops import test_builder, test_movement_ops, test_reduction_ops, test_window_ops
from tests.ops.rows import DTYPES, INTEGERS

ROWS = test_movement_ops.ROWS | test_reduction_ops.ROWS | test_window_ops.ROWS | test_builder.METHODS
del ROWS["resize"]  # an integer result that lies halfway may round either way

#: The rows that must refuse some dtypes. Any other refusal is a failure.
REFUSED = {
    ("bool",): [
        "stack",
        "scatter by add",
        "scatter by multiply",
        "scatter elements",
        "sum",
        "product",
        "variance",
        "running sums",
        "matrix product",
        "a batch times one matrix",
        "batches broadcast",
        "vector products",
        "an empty product",
        "an empty sum of products",
        "einsum",
        "dilated sums",
        "hand-written gradients",
        "slices",
        "flip, repeat and pad",
        "products",
    ],
    ("bool", *INTEGERS): [
        "logsumexp",
        "norms",
        "softmax",
        "log softmax",
        "layer norm",
        "rms norm",
        "group norm",
        "group norm, channels last",
        "instance norm",
        "batch norm",
        "local response norm",
        "a convolution of no channels is its bias",
        "a convolution of no pictures",
        "operators",
        "an operand placed by axis",
        "small helpers",
        "select, isclose and cast",
        "softmax and layer norm",
        "batch norm at inference",
        "one of Paddle's ops by name",
        "reductions",
        "scalars and whole numbers",
        "the builder's pool gradient",
    ],
    ("bool", "int8", "int16", "uint8", "float16", "bfloat16"): ["bitcasts between widths"],
    tuple(DTYPES): ["eye", "batch norm in training"],  # they mix their inputs with float32
}
CASES = [
    (name, dtype)
    for name, row in ROWS.items()
    for dtype in DTYPES
    if dtype != "float32" and any(isinstance(x, list) for x in row.inputs)
]


def is_refused(name, dtype):
    return any(dtype in dtypes and name in names for dtypes, names in REFUSED.items())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [case for case in CASES if not is_refused(*case)])
def test_compiled_code_agrees_with_the_reference(name, dtype):
    ROWS[name].check_in(dtype)


@pytest.mark.parametrize(("name", "dtype"), [case for case in CASES if is_refused(*case)])
def test_a_dtype_is_refused(name, dtype):
    with pytest.raises(GraphError):
        ROWS[name].check_in(dtype)
