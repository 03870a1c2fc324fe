"""An op means what its own opset says, or it is refused by name."""

import numpy as np
import pytest

from oarlock.errors import Unsupported
from oarlock.frontends.onnx import translate
from tests.onnx_frontend.edges import case, f32
from tests.onnx_frontend.harness import assert_same, interpreted, parse, single_op

x = f32(np.arange(-8, 8)).reshape(2, 2, 2, 2)
pair, rows = f32([2, 3]), x[0, 0]
channels = pair.reshape(2, 1, 1)
OLD = {
    "a slope for each channel": (case("PRelu", x, pair, opset=6), np.where(x < 0, x * channels, x)),
    "one slope": (case("PRelu", x, pair[:1], opset=6), np.where(x < 0, x * 2, x)),
    "slopes along the width": (case("PRelu", x, pair, opset=7), np.where(x < 0, x * pair, x)),
    "broadcasting from an axis": (case("Add", x, pair, opset=6, broadcast=1, axis=1), x + channels),
    "broadcasting two axes": (case("Div", x, rows, opset=6, broadcast=1, axis=0), x / rows[..., None, None]),
    "broadcasting at the end": (case("Sub", x, pair, opset=6, broadcast=1), x - pair),
    "broadcasting one element": (case("Mul", x, f32([[3]]), opset=6, broadcast=1, axis=3), x * 3),
    "a comparison": (case("Less", x, pair, opset=1, broadcast=1, axis=1), x < channels),
    "a power": (case("Pow", x, pair, opset=1, broadcast=1, axis=1), x**channels),
    "a product's addend": (case("Gemm", rows, rows, pair, opset=6, broadcast=1), rows @ rows + pair),
    "a hint about memory": (case("Relu", x, opset=1, consumed_inputs=[0]), np.maximum(x, 0)),
    "concat's default axis": (case("Concat", x, x, opset=3), np.concatenate([x, x], 1)),
    "a dtype by name": (case("Cast", x, opset=5, to="INT32"), x.astype(np.int32)),
    "a shape as an attribute": (case("Reshape", x, opset=4, shape=[0, -1]), x.reshape(2, 8)),
    "dropout in test mode": (case("Dropout", x, opset=6, is_test=1, ratio=0.3), x),
    "stored statistics": (
        case("BatchNormalization", x, pair, pair, pair, pair**2, opset=6, is_test=1, epsilon=0.0),
        x,
    ),
}


@pytest.mark.parametrize("name", OLD)
def test_an_old_meaning(name):
    (operands, attributes), expected = OLD[name]
    assert_same(interpreted(single_op(*operands, **attributes), {"x": operands[1]}), [expected])


REFUSED = {
    "Dropout.*is_test=0": case("Dropout", x, opset=6),
    "BatchNormalization.*is_test=0": case("BatchNormalization", x, pair, pair, pair, pair, opset=6),
    "Pad is not supported in opset 1.*opset 2 or newer": case("Pad", x, opset=1, paddings=[0] * 8),
    "Upsample is not supported in opset 6": case("Upsample", x, opset=6, height_scale=2.0, width_scale=2.0),
    "Selu is not supported in opset 5": case("Selu", x, opset=5),
    "LSTM is not supported in opset 6": case("LSTM", x, x, x, opset=6),
    "opset 30 is too new": case("Relu", x, opset=30),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_op_or_the_opset(message):
    operands, attributes = REFUSED[message]
    with pytest.raises(Unsupported, match=f"(?s){message}"):
        translate(single_op(*operands, **attributes))


def with_function(opset):
    return parse(
        f"""g (float[2, 2, 2, 2] x, float[2] slope) => (float[] y) {{ y = local.Leak (x, slope) }}
        <domain: "local", opset_import: ["" : {opset}]>
        Leak (a, s) => (b) {{ b = PRelu (a, s) }}""",
        domains=["local"],
    )


def test_a_function_has_its_own_opset():
    assert_same(interpreted(with_function(6), {"x": x, "slope": pair}), [OLD["a slope for each channel"][1]])
    with pytest.raises(Unsupported, match="opset 30 is too new"):
        translate(with_function(30))


def test_another_domain_that_is_too_new_is_refused_only_if_it_is_used():
    used, unused = single_op("com.microsoft.QuickGelu", x), single_op("Neg", x)
    used.opset_import[1].version = unused.opset_import[1].version = 2
    assert_same(interpreted(unused, {"x": x}), [-x])
    with pytest.raises(Unsupported, match=r"com\.microsoft opset 2 is too new"):
        translate(used)
