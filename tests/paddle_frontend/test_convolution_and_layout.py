"""conv2d, conv2d_transpose and transfer_layout on generated code, in all their forms."""

from itertools import product

import ml_dtypes
import numpy as np
import paddle
import pytest

import oarlock
from oarlock import ir
from oarlock.frontends.paddle import Block, Operation, Program, Variable, to_graph
from tests.paddle_frontend.legacy_cases import floats
from tests.paddle_frontend.oracle import assert_same, run_legacy_op, single_op, static_program


def compiled(op_type, inputs, attrs, outputs, constants=()):
    graph, arrays = single_op(op_type, inputs, attrs, outputs, constants)
    return oarlock.compile(graph).run(arrays)


# name -> (input shape, filter shape, attributes)
TRANSPOSED = {
    "plain": ((2, 3, 5, 5), (3, 6, 3, 3), {}),
    "bias": ((2, 3, 5, 5), (3, 6, 3, 3), dict(paddings=[1, 1], fuse_bias=True)),
    "bias and relu": ((2, 3, 5, 5), (3, 6, 3, 3), dict(fuse_bias=True, fuse_activation="relu")),
    "pad": ((2, 3, 10, 10), (3, 6, 3, 3), dict(paddings=[1, 1])),
    "stride": ((2, 3, 6, 6), (3, 6, 3, 3), dict(paddings=[1, 1], strides=[2, 2])),
    "asymmetric pad": ((2, 3, 5, 5), (3, 6, 3, 3), dict(paddings=[0, 0, 1, 2])),
    "SAME": ((2, 3, 5, 5), (3, 6, 3, 3), dict(padding_algorithm="SAME")),
    "VALID": ((2, 3, 5, 5), (3, 6, 3, 3), dict(paddings=[1, 1], padding_algorithm="VALID")),
    "VALID NHWC": (
        (2, 5, 5, 3),
        (3, 6, 3, 3),
        dict(paddings=[1, 1], padding_algorithm="VALID", data_format="NHWC"),
    ),
    "dilations": ((4, 3, 8, 7), (3, 6, 4, 3), dict(strides=[2, 1], dilations=[1, 2], paddings=[1, 3, 2, 1])),
    "groups": ((2, 4, 5, 5), (4, 3, 3, 3), dict(paddings=[1, 1], groups=2)),
    "groups NHWC": ((2, 5, 5, 4), (4, 3, 3, 3), dict(paddings=[1, 1], groups=2, data_format="NHWC")),
}
ONEDNN = dict(
    use_mkldnn=True,
    is_test=True,
    fuse_activation="",
    fuse_alpha=0.0,
    fuse_beta=0.0,
    mkldnn_data_type="float32",
    force_fp32_output=False,
)


@pytest.mark.parametrize("constants", [(), ("Filter", "Bias")], ids=["fed filter", "constant filter"])
@pytest.mark.parametrize("name", TRANSPOSED)
def test_conv2d_transpose(name, constants):
    x_shape, w_shape, attrs = TRANSPOSED[name]
    inputs = dict(Input=floats(*x_shape), Filter=floats(*w_shape))
    geometry = {key: value for key, value in attrs.items() if not key.startswith("fuse")}
    (expected,) = run_legacy_op("conv2d_transpose", inputs, geometry, ["Output"])
    if attrs.get("fuse_bias"):  # Paddle's kernels skip the bias and the activation
        inputs["Bias"] = floats(6)
        expected = expected + inputs["Bias"][:, None, None]
    if attrs.get("fuse_activation"):
        expected = np.maximum(expected, 0)
    assert_same(compiled("conv2d_transpose", inputs, ONEDNN | attrs, ["Output"], constants), [expected])


@pytest.mark.parametrize(("layout", "dtype"), list(product(["NCHW", "NHWC"], ["float32", "float16"])))
def test_conv2d_and_its_gradients(layout, dtype):
    shape = (3, 16, 32, 32) if layout == "NCHW" else (3, 32, 32, 16)
    inputs = dict(Input=floats(*shape, low=0, high=1), Filter=floats(16, 16, 3, 3, low=0, high=1))
    inputs = {slot: array.astype(dtype) for slot, array in inputs.items()}
    attrs = dict(
        strides=[1, 1], paddings=[0, 0], dilations=[1, 1], groups=1, data_format=layout, use_cudnn=True
    )
    (y,) = compiled("conv2d", inputs, attrs, ["Output"])
    dy = floats(*y.shape, low=0, high=1).astype(dtype)
    gradients = compiled("conv2d_grad", {**inputs, "Output@GRAD": dy}, attrs, ["Input@GRAD", "Filter@GRAD"])

    wide = {slot: array.astype("float64") for slot, array in inputs.items()}  # Paddle has no float16 kernel
    expected = run_legacy_op("conv2d", wide, attrs, ["Output"], dy.astype("float64"), ["Input", "Filter"])
    for got, want in zip([y, *gradients], expected, strict=True):
        assert got.dtype == dtype
        np.testing.assert_allclose(got, want, rtol=1e-3 if dtype == "float16" else 1e-5, atol=1e-6)


@pytest.mark.parametrize("op_type", ["fused_conv2d", "conv2d_transpose"])
@pytest.mark.parametrize("force_fp32_output", [False, True])
def test_a_bfloat16_convolution_rounds_its_operands(op_type, force_fp32_output):
    inputs = dict(Input=floats(2, 4, 5, 5), Filter=floats(4, 4, 3, 3))
    rounded = {slot: array.astype(ml_dtypes.bfloat16).astype("float32") for slot, array in inputs.items()}
    (expected,) = run_legacy_op(op_type.removeprefix("fused_"), rounded, {}, ["Output"])
    attrs = dict(mkldnn_data_type="bfloat16", force_fp32_output=force_fp32_output)
    (y,) = compiled(op_type, inputs, attrs, ["Output"])
    assert y.dtype == (np.float32 if force_fp32_output else ml_dtypes.bfloat16)
    np.testing.assert_allclose(
        y.astype("float32"), expected, rtol=0 if force_fp32_output else 2**-8, atol=1e-5
    )


def test_a_fused_convolution_adds_its_residual_before_the_activation():
    inputs = dict(Input=floats(2, 4, 5, 5), Filter=floats(3, 4, 3, 3))
    (plain,) = run_legacy_op("conv2d", inputs, {}, ["Output"])
    inputs |= dict(Bias=floats(3), ResidualData=floats(*plain.shape))
    got = compiled(
        "fused_conv2d", inputs, dict(fuse_residual_connection=True, fuse_activation="relu"), ["Output"]
    )
    assert_same(got, [np.maximum(plain + inputs["Bias"][:, None, None] + inputs["ResidualData"], 0)])


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", ml_dtypes.bfloat16, "uint16", "float64", "int8", "bool"]
)
@pytest.mark.parametrize(("source", "target", "axes"), [(0, 1, (0, 2, 3, 1)), (1, 2, (0, 3, 1, 2))])
def test_transfer_layout_moves_bits(dtype, source, target, axes, rng):
    width = np.dtype(dtype).itemsize
    x = rng.integers(0, 2 if dtype == "bool" else 256, (2, 5, 10, 10 * width), "uint8").view(dtype)
    (y,) = compiled("transfer_layout", dict(X=x), dict(src_layout=source, dst_layout=target), ["Out"])
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.transpose(axes).shape, x.transpose(axes).tobytes())


def softmax(layout):
    return "softmax", dict(axis=-1, use_cudnn=True, data_format=layout)


def transfer(target):
    return "transfer_layout", dict(src_layout=0, dst_layout=target)


CHAINS = {
    "NCHW softmax, then NHWC": [softmax("NCHW"), softmax("NHWC")],
    "a softmax's result counts as NCHW again": [softmax("NHWC"), softmax("NHWC")],
    "already NHWC": [transfer(1), softmax("NHWC")],
    "back to NCHW": [transfer(1), softmax("NCHW")],
    "AnyLayout takes it as it comes": [transfer(1), softmax("AnyLayout")],
    "elementwise ops pass the tag on": [
        transfer(1),
        ("relu", {}),
        ("scale", dict(scale=2.0)),
        softmax("NHWC"),
    ],
    "other ops drop it": [transfer(1), ("flip", dict(axis=[0])), softmax("NHWC")],
    "a second transfer does nothing": [transfer(1), transfer(1)],
    "there and back": [transfer(1), transfer(2)],
}


@pytest.mark.parametrize("name", CHAINS)
def test_the_executors_implicit_transfers(name):
    x = floats(2, 3, 4, 5)
    chain = [
        Operation(op_type, {"X": [f"v{i}"]}, {"Out": [f"v{i + 1}"]}, attrs)
        for i, (op_type, attrs) in enumerate(CHAINS[name])
    ]
    last = chain[-1].writes[0]
    with static_program("legacy") as (main, _):
        paddle.static.data("v0", x.shape, x.dtype)
        for op in chain:
            main.global_block().create_var(name=op.writes[0], dtype=x.dtype)
            main.global_block().append_op(
                type=op.type, inputs=op.inputs, outputs=op.outputs, attrs=dict(op.attrs)
            )
        expected = paddle.static.Executor(paddle.CPUPlace()).run(main, feed={"v0": x}, fetch_list=[last])
    graph = to_graph(Program(Block(chain), [Variable("v0", ir.F32, x.shape)], [(last, last)]))
    assert_same(oarlock.compile(graph).run([x]), expected)
