"""Single ops against ONNX Runtime, with open sizes and with attributes that the node tests leave out."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper

from oarlock import ir, ops
from tests.onnx_frontend.harness import assert_same, compiled, interpreted, onnx_runtime, parse, single_op

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def codes(*shape, dtype=np.uint8):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def check(op, x, *constants, atol=2e-5, **attributes):
    model = single_op(op, x, *constants, **attributes)
    assert_same(interpreted(model, {"x": x}), onnx_runtime(model, {"x": x}), atol=atol)


def case(*operands, **attributes):
    return operands, attributes


image, byte, f32 = floats(2, 4, 7, 6), np.uint8, np.float32
OLD_OPSETS = {
    "softmax over trailing axes": case("Softmax", image, opset=11, axis=1),
    "slice by attributes": case("Slice", image, opset=9, starts=[1, -4], ends=[99, -1], axes=[2, 3]),
    "pad by attributes": case("Pad", image, opset=7, pads=[0, 0, 1, 2, 0, 0, 3, 0], value=1.5),
    "clip by attributes": case("Clip", image, opset=7, min=-0.5, max=0.25),
    "top k by attribute": case("TopK", image, opset=9, outputs=2, k=2),
    "split by attribute": case("Split", image, opset=11, outputs=2, axis=2, split=[3, 4]),
    "upsample by attribute": case("Upsample", image, opset=7, mode="linear", scales=[1.0, 1.0, 2.0, 1.5]),
    "nearest resize that shrinks": case("Resize", image, f32([1, 1, 0.6, 1.5]), opset=10),
}
WINDOWS = {
    "boxes pooled by whole pixels": case(
        "MaxRoiPool",
        image,
        f32([[1, 0, 1, 9, 11], [0, 3, 3, 2, 2], [1, -8, 5, 5, 30]]),
        pooled_shape=[3, 2],
        spatial_scale=0.5,
        opset=20,
    ),
    "same lower": case("Conv", image, floats(6, 2, 4, 2), auto_pad="SAME_LOWER", strides=[2, 3], group=2),
    "transposed, same": case(
        "ConvTranspose", image, floats(4, 3, 3, 4), auto_pad="SAME_UPPER", strides=[2, 2]
    ),
    "transposed to a shape": case(
        "ConvTranspose", image, floats(4, 3, 4, 3), output_shape=[13, 12], strides=[2, 2]
    ),
    "output padding": case(
        "ConvTranspose",
        floats(1, 3, 28, 28),
        floats(3, 2, 3, 3),
        strides=[2, 2],
        pads=[1] * 4,
        output_padding=[1, 1],
    ),
    "ceil mode counts pads but not overhang": case(
        "AveragePool",
        image,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
        ceil_mode=1,
        count_include_pad=1,
    ),
    "indices count batch and channels": case(
        "MaxPool", image, outputs=2, kernel_shape=[2, 3], strides=[2, 2]
    ),
}
QUANTIZED = {
    f"integer products of depth {k}": case(
        "MatMulInteger", codes(3, k) | 240, codes(k, 5) | 240, byte(1), byte(2), open_axes=[0]
    )
    for k in (256, 400, 4096, 5000)
} | {
    "integer convolution": case(
        "ConvInteger", codes(1, 64, 6, 6) | 240, codes(4, 64, 3, 3) | 240, byte(3), pads=[1] * 4
    ),
    "all zeros quantise": case("DynamicQuantizeLinear", np.zeros(4, f32), outputs=3),
    "add": case(
        "com.microsoft.QLinearAdd",
        codes(3, 5),
        f32(0.11),
        byte(9),
        codes(5),
        f32(0.07),
        byte(99),
        f32(0.173),
        byte(7),
    ),
    "sigmoid": case("com.microsoft.QLinearSigmoid", codes(40), f32(0.03), byte(128), f32(1 / 256), byte(0)),
    "leaky relu": case(
        "com.microsoft.QLinearLeakyRelu", codes(40), f32(0.03), byte(128), f32(0.0217), byte(30), alpha=0.1
    ),
    "average pool": case(
        "com.microsoft.QLinearAveragePool",
        codes(1, 5, 4, 3),
        f32(0.1),
        byte(3),
        f32(0.1037),
        byte(2),
        kernel_shape=[3, 3],
        channels_last=1,
    ),
    "concat": case(
        "com.microsoft.QLinearConcat", np.array(0.13, f32), byte(5), codes(4), f32(0.1), byte(3), axis=0
    ),
    "gemm": case(
        "com.microsoft.QGemm",
        codes(3, 8),
        f32(0.1),
        byte(3),
        codes(4, 8),
        f32(0.01),
        byte(120),
        np.int32([1, -99, 3, 400]),
        transB=1,
    ),
    "dynamic matmul": case(
        "com.microsoft.DynamicQuantizeMatMul", floats(3, 8), codes(8, 4), f32(0.01), byte(120), floats(4)
    ),
    "four-bit weights": case(
        "com.microsoft.MatMulNBits",
        floats(3, 40),
        codes(5, 3, 8),
        floats(5, 3) / 8,
        codes(5, 2),
        K=40,
        N=5,
        bits=4,
        block_size=16,
    ),
}
tokens = floats(2, 5, 8)
FUSED = {
    "conv": case(
        "com.microsoft.FusedConv",
        image,
        floats(3, 4, 1, 1),
        floats(3),
        floats(2, 3, 7, 6),
        activation="Clip",
        activation_params=[0.0, 1.0],
    ),
    "gemm": case(
        "com.microsoft.FusedGemm",
        floats(3, 4),
        floats(4, 2),
        floats(2),
        activation="LeakyRelu",
        activation_alpha=0.3,
    ),
    "matmul": case(
        "com.microsoft.FusedMatMul", floats(3, 2, 4), floats(2, 5, 4), alpha=0.5, transBatchA=1, transB=1
    ),
    "bias gelu": case("com.microsoft.BiasGelu", tokens, floats(8)),
    "fast gelu": case("com.microsoft.FastGelu", tokens, floats(8)),
    "quick gelu": case("com.microsoft.QuickGelu", tokens),
    "skip layer norm": case("com.microsoft.SkipLayerNormalization", tokens, floats(2, 5, 8), *floats(3, 8)),
    "skip rms norm": case(
        "com.microsoft.SkipSimplifiedLayerNormalization", tokens, floats(2, 5, 8), floats(8)
    ),
    "embeddings": case(
        "com.microsoft.EmbedLayerNormalization",
        np.int32([[3, 1, 2]]),
        np.int32([[0, 1, 1]]),
        *floats(3, 4, 8),
        *floats(2, 8),
        np.int32([[1, 1, 0]]),
        outputs=2,
    ),
    **{
        f"attention, mask of rank {mask.ndim}": case(
            "com.microsoft.Attention", tokens, floats(8, 24) / 3, floats(24), mask, num_heads=2
        )
        for mask in (np.int32([5, 2]), np.tri(2, 5, 2, np.int32), np.int32([np.tri(5)] * 2))
    },
}
BOXES = {
    f"suppression, centres {centres}": case(
        "NonMaxSuppression",
        abs(floats(2, 200, 4)),
        floats(2, 3, 200),
        np.int64([30]),
        f32([0.3]),
        f32([0.1]),
        center_point_box=centres,
    )
    for centres in (0, 1)
}
CASES = BOXES | OLD_OPSETS | WINDOWS | QUANTIZED | FUSED


@pytest.mark.parametrize("name", CASES)
def test_op_matches_onnx_runtime(name):
    operands, attributes = CASES[name]
    check(*operands, **attributes)


def test_compiled_integer_products_are_exact_for_weights_of_uneven_rows(rng):
    """Such weights are large and dense enough for kernels that round more than a plain sum."""
    a = rng.integers(0, 256, (40, 256), np.uint8) >> rng.integers(0, 4, (40, 256), np.uint8)
    b = (rng.integers(-127, 128, (256, 256)) * rng.choice([1, 0.3, 0.02], (256, 1))).astype(np.int8)
    model = parse("product (uint8[n, 256] a) => (int32[n, 256] y) { y = MatMulInteger (a, b) }")
    model.graph.initializer.append(numpy_helper.from_array(b, "b"))
    assert_same(compiled(model, {"a": a}), [a.astype(np.int32) @ b])


RECURRENT = {
    "RNN": (
        1,
        1,
        dict(
            activations=["LeakyRelu", "HardSigmoid"], activation_alpha=[0.1, 0.3], activation_beta=[0.4, 0.4]
        ),
    ),
    "GRU": (3, 1, dict(linear_before_reset=1)),
    "GRU, reset first": (3, 1, dict(clip=0.7)),
    "LSTM": (4, 2, {}),
    "LSTM, coupled": (4, 2, dict(input_forget=1)),
}


@pytest.mark.parametrize(("name", "steps"), list(itertools.product(RECURRENT, [1, 5, 19])))
def test_recurrent_layer_in_both_directions_with_uneven_lengths(name, steps):
    gates, states, attributes = RECURRENT[name]
    weights = floats(2, gates * 4, 6), floats(2, gates * 4, 4), floats(2, gates * 8)
    initial, peepholes = floats(states, 2, 3, 4), floats(states - 1, 2, 12)
    operands = *weights, np.int32([steps, 1, min(3, steps)]), *initial, *peepholes
    attributes |= dict(
        direction="bidirectional", hidden_size=4, outputs=1 + states, open_axes=[0] * (steps > 1)
    )
    check(name.split(",")[0], floats(steps, 3, 6), *operands, **attributes)


EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "ij,jk,kl": [(2, 3), (3, 4), (4, 5)],
    "...ij,...j->...i": [(2, 1, 3, 4), (5, 4)],
    "iij,jk->ki": [(3, 3, 2), (2, 4)],
    "ii": [(3, 3)],
    "iii->i": [(2, 2, 2)],
    "i,j->ji": [(2,), (3,)],
    "ab,cb->": [(2, 3), (4, 1)],
    "aB,Ba->Ba": [(1, 3), (3, 1)],
    "ik,kj": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum_matches_numpy(equation):
    arrays = [rng.integers(-9, 9, shape) for shape in EQUATIONS[equation]]
    inputs = [ops.parameter(f"x{i}", x.dtype, x.shape) for i, x in enumerate(arrays)]
    graph = ir.Graph(inputs, [ops.einsum(equation, *inputs)])
    assert_same(ir.interpret(graph, arrays), [np.einsum(equation, *arrays)])
