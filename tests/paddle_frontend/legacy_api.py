"""Paddle 3.3 has lost the legacy form of some functions. These append the ops that Paddle 2 did."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import paddle
import paddle.nn.functional as F
from paddle.base.layer_helper import LayerHelper
from paddle.nn.layer import transformer


def legacy_op(op_type, inputs, attrs, dtype, slot="Out"):
    helper = LayerHelper(op_type)
    result = helper.create_variable_for_type_inference(dtype)
    helper.append_op(type=op_type, inputs=inputs, outputs={slot: result}, attrs=attrs)
    return result


def plain(op_type, dtype=None):
    return lambda *xs: legacy_op(op_type, dict(zip("XY", xs)), {}, dtype or xs[0].dtype)


def matmul(x, y, transpose_x=False, transpose_y=False):
    return legacy_op("matmul_v2", dict(X=x, Y=y), dict(trans_x=transpose_x, trans_y=transpose_y), x.dtype)


def argmax(x, axis):
    return legacy_op("arg_max", dict(X=x), dict(axis=axis), "int64")


SAME_NAME = "abs acos acosh asin atanh bmm ceil cos cosh dot exp expm1 floor log log10 log1p log2 round rsqrt"
SAME_NAME += " sign sin sinh sqrt tanh logical_and logical_not logical_or logical_xor"

PADDLE = {
    **{name: plain(name) for name in SAME_NAME.split()},
    **{name: plain(f"{name}_v2", "bool") for name in ("isfinite", "isinf", "isnan")},
    "multiply": plain("elementwise_mul"),
    "maximum": plain("elementwise_max"),
    "minimum": plain("elementwise_min"),
    "greater_than": plain("greater_than", "bool"),
    "matmul": matmul,
    "argmax": argmax,
}
FUNCTIONAL = {name: plain(name) for name in ("gelu", "sigmoid", "softplus", "tanh")}


@contextmanager
def legacy_api():
    with ExitStack() as stack:
        stack.enter_context(paddle.pir_utils.OldIrGuard())
        for module, functions in (paddle, PADDLE), (transformer.tensor, PADDLE), (F, FUNCTIONAL):
            stack.enter_context(mock.patch.multiple(module, create=True, **functions))
        yield
