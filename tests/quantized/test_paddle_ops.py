"""Paddle's quantising ops, and its layers of bytes for oneDNN, one at a time against Paddle's executor."""

import numpy as np
import pytest

import oarlock
from oarlock import ir, ops, passes
from oarlock.errors import GraphError, Unsupported
from oarlock.frontends.paddle import apply_op
from tests.paddle_frontend.legacy_cases import case
from tests.paddle_frontend.oracle import assert_same, run_legacy_op, single_op
from tests.quantized.support import codes

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def with_neighbours(x):
    return np.concatenate([x, np.nextafter(x, np.float32(np.inf)), np.nextafter(x, np.float32(-np.inf))], -1)


# Each row has every tie for its scale and the floats beside it. The first two scales count as 0.
SCALES = np.float32([0, 1e-35, 0.7, 127])
TIES = with_neighbours(np.arange(-260, 260, dtype="float32") / 254 * np.maximum(SCALES, 1e-6)[:, None])
WITHIN = TIES.clip(-SCALES[:, None], SCALES[:, None])


def faking():
    for rounding, bits in (0, 8), (1, 8), (0, 4), (1, 4), (0, 12), (1, 16):
        attrs, form = dict(round_type=rounding, bit_length=bits), f"{bits} bits, round_type {rounding}"
        linear = dict(X=TIES, Scale=SCALES, ZeroPoint=SCALES * 0)
        yield (
            f"quantize_linear, {form}",
            case("quantize_linear", "Y", dict(attrs, qmax=2 ** (bits - 1) - 1), **linear),
        )
        for verb in "quantize", "quantize_dequantize":
            yield f"{verb}, {form}", case(f"fake_{verb}_abs_max", "Out OutScale", attrs, X=WITHIN[3])
            for axis, x in enumerate([WITHIN, WITHIN.T.copy()]):
                op = case(
                    f"fake_channel_wise_{verb}_abs_max", "Out OutScale", dict(attrs, quant_axis=axis), X=x
                )
                yield f"{verb} on axis {axis}, {form}", op
        for name in "quantize_range", "quantize_moving_average", "quantize_dequantize_moving_average":
            for row in 0, 2, 3:
                op = case(
                    f"fake_{name}_abs_max",
                    "Out",
                    dict(attrs, is_test=True),
                    X=TIES[row],
                    InScale=SCALES[[row]],
                )
                yield f"{name} with the scale {SCALES[row]:.1f}, {form}", op


def restoring():
    whole, by_channel = codes(RNG, (3, 3, 40), "int8"), np.float32([0.3, 1.7, 9.1])
    for x in whole, whole.astype("float32"), np.rint(floats(3, 3, 40) * 1e4), floats(3, 3, 40):
        kind = f"{x.dtype} up to {x.max():.0f}"
        for axis, scale in (-1, by_channel[:1]), (1, by_channel):
            op = case("dequantize_linear", "Y", dict(quant_axis=axis), X=x, Scale=scale, ZeroPoint=scale * 0)
            yield f"dequantize_linear of {kind} on axis {axis}", op
        name = "dequantize_abs_max" if x is whole else "fake_dequantize_max_abs"
        yield f"{name} of {kind}", case(name, attrs=dict(max_range=127.0), X=x, Scale=by_channel[:1])
    name, sums = "fake_channel_wise_dequantize_max_abs", np.rint(floats(40, 3, 3) * 1e4)
    yield (
        "weights by channel",
        case(name, attrs=dict(quant_axis=1), X=whole.astype("float32"), Scales=[by_channel]),
    )
    for axis in 1, 2:
        attrs = dict(quant_bits=[6, 8], x_num_col_dims=axis)
        yield f"sums on axis {axis}", case(name, attrs=attrs, X=sums, Scales=[by_channel, by_channel[1:2]])
    yield "an observer", case("moving_average_abs_max_scale", attrs=dict(is_test=True), X=sums)


def onednn(op_type, out, attrs, **slots):
    return case(op_type, out, dict(attrs, use_onednn=True, mkldnn_data_type="int8"), **slots)


def small(shape, dtype):
    """Without VNNI, oneDNN's sums of larger codes saturate."""
    return codes(RNG, shape, dtype) >> 2


def converting():
    x = with_neighbours(np.arange(-600, 600, dtype="float32") / 8)[None]
    for attrs in {}, dict(is_negative_input=True), dict(Shift=127.0), dict(Scale=3.3):
        yield f"quantize with {attrs}", onednn("quantize", "Output", dict(Scale=4.0) | attrs, Input=x)
    for dtype, shift in ("int8", 0.0), ("uint8", 0.0), ("uint8", 128.0):
        every = np.arange(256, dtype="uint8").view(dtype)[None]
        yield (
            f"dequantize {dtype} less {shift}",
            onednn("dequantize", "Output", dict(Scale=3.3, Shift=shift), Input=every),
        )
        for after in 0.0, 101.0:
            attrs = dict(Scale_in=3.3, Scale_out=5.1, Shift_in=shift, Shift_out=after)
            yield (
                f"requantize {dtype} from {shift} to {after}",
                onednn("requantize", "Output", attrs, Input=every),
            )
        for kind in "max", "avg":
            attrs = dict(pooling_type=kind, ksize=[2, 2], paddings=[1, 0])
            yield f"{kind} pool of {dtype}", onednn("pool2d", "Out", attrs, X=codes(RNG, (1, 8, 6, 6), dtype))
    for name in "add", "mul":
        attrs = dict(scale_x=20.3, scale_y=47.1, scale_out=18.7, fuse_activation="relu")
        slots = dict(X=codes(RNG, (2, 8, 5, 5), "int8"), Y=codes(RNG, (2, 8, 5, 5), "int8"))
        yield f"{name} of codes", onednn(f"fused_elementwise_{name}", "Out", attrs, **slots)
    attrs = dict(axis=[0, 2, 1], scale=4.0, output_data_type="int8", fused_unsqueeze2_axes=[1])
    yield "a transpose that quantises", onednn("fused_transpose", "Out", attrs, X=floats(2, 5, 7) * 20)
    attrs = dict(axis=[1, 0], scale=0.3, shift=128.0, output_data_type="fp32")
    yield "a transpose that dequantises", onednn("fused_transpose", "Out", attrs, X=codes(RNG, (5, 7)))


def layers():
    scales = dict(Scale_in=20.3, Scale_out=9.7, Scale_weights=RNG.uniform(20, 60, 8).tolist())
    convolutions = {
        "plain": {},
        "to floats": dict(force_fp32_output=True),
        "with relu": dict(fuse_activation="relu"),
        "with relu6": dict(fuse_activation="relu6", fuse_beta=6.0),
        "with hard swish": dict(fuse_activation="hard_swish", fuse_alpha=1 / 6, fuse_beta=0.5),
        "with one scale": dict(Scale_weights=[31.0]),
        "depthwise": dict(groups=8),
        "with a residual": dict(fuse_residual_connection=True, Scale_in_eltwise=11.3),
        "with a residual and relu": dict(
            fuse_residual_connection=True, Scale_in_eltwise=11.3, fuse_activation="relu"
        ),
    }
    for dtype in "int8", "uint8":
        for name, attrs in convolutions.items():
            w = floats(8, 8 // attrs.get("groups", 1), 3, 3)
            slots = dict(Input=small((2, 8, 6, 7), dtype), Filter=w, Bias=floats(8))
            slots |= dict(ResidualData=codes(RNG, (2, 8, 6, 7), dtype)) if "residual" in name else {}
            attrs = scales | dict(attrs, paddings=[1, 1], is_test=True)
            yield f"a convolution of {dtype}, {name}", onednn("fused_conv2d", "Output", attrs, **slots)
        for attrs in (
            {},
            dict(force_fp32_output=True),
            dict(activation_type="relu"),
            dict(fuse_activation="abs"),
        ):
            slots = dict(Input=small((5, 24), dtype), W=floats(24, 8), Bias=floats(8))
            yield f"fc of {dtype} with {attrs}", onednn("fc", "Out", scales | attrs, **slots)
        attrs = dict(scale_x=20.3, scale_y=[31.0], force_fp32_output=True)
        yield f"mul of {dtype}", onednn("mul", "Out", attrs, X=small((5, 24), dtype), Y=floats(24, 8))
    scales, slots = (
        dict(Scale_x=20.3, Scale_y=31.0, Scale_out=9.7),
        dict(X=small((2, 6, 8), "int8"), Y=small((2, 6, 8), "int8")),
    )
    heads = {
        f"fused_{step}_{x}": v
        for x in "XY"
        for step, v in dict(reshape=[0, 0, 2, 4], transpose=[0, 2, 1, 3]).items()
    }
    for attrs in {}, dict(fuse_activation="relu"), dict(force_fp32_output=True):
        all_attrs = dict(scales, trans_y=True, matmul_alpha=0.7, **heads, **attrs)
        yield f"fused_matmul with {attrs}", onednn("fused_matmul", "Out", all_attrs, **slots)


EXACT = dict([*faking(), *restoring(), *converting()])
LAYERS = dict(layers())
COMPILED = [
    "quantize_linear, 8 bits, round_type 0",
    "quantize_linear, 8 bits, round_type 1",
    "quantize_dequantize on axis 1, 16 bits, round_type 1",
    "quantize_dequantize_moving_average with the scale 0.7, 8 bits, round_type 1",
    "avg pool of int8",
]


@pytest.mark.parametrize("name", EXACT)
def test_an_op_gives_paddles_bits(name):
    expected = run_legacy_op(*EXACT[name])
    for constants in (), EXACT[name][1]:
        for got, want in zip(ir.interpret(*single_op(*EXACT[name], constants)), expected, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in COMPILED else pytest.mark.slow) for name in EXACT]
)
def test_the_compiled_op_gives_them_too(name):
    graph, arrays = single_op(*EXACT[name], constants=["Scale", "InScale", "Scales"])
    for got, want in zip(oarlock.compile(graph).run(arrays), run_legacy_op(*EXACT[name]), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def assert_is_paddles(name, got):
    """The scales are multiplied in another order, so a rare tie may go the other way."""
    (want,) = run_legacy_op(*LAYERS[name])
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if got.dtype == np.float32:
        np.testing.assert_allclose(got, want, atol=1e-6 * np.abs(want).max())
    else:
        assert np.abs(got.astype(int) - want).sum() <= 1


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_codes_means_what_onednn_computes(name):
    assert_is_paddles(name, *ir.interpret(*single_op(*LAYERS[name])))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if i % 12 else ()) for i, name in enumerate(LAYERS)]
)
def test_a_layer_of_codes_is_summed_in_integers(name):
    weights = ["Filter", "W", "Bias", *["Y"] * name.startswith("mul")]
    graph, arrays = single_op(*LAYERS[name], constants=weights)
    assert any(node.op.name == "integer_layer" for node in passes.optimize(graph).nodes)
    assert_is_paddles(name, *oarlock.compile(graph).run(arrays))


def test_batch_norm_applies_the_relu_that_was_fused_into_it():
    slots = dict(
        X=floats(2, 3, 4, 4), Variance=floats(3) ** 2, **{s: floats(3) for s in ("Mean", "Scale", "Bias")}
    )
    op = case("batch_norm", "Y", dict(is_test=True, use_onednn=True, fuse_with_relu=True), **slots)
    assert_same(ir.interpret(*single_op(*op)), run_legacy_op(*op))


OLDER = {  # an op that Paddle 3 runs on bytes only as a fused one, and its attributes in both forms
    "matmul": (dict(Scale_x=20.3, Scale_y=31.0, Scale_out=0.7),) * 2,
    "elementwise_add": (
        dict(Scale_x=20.3, Scale_y=31.0, Scale_out=9.7),
        dict(scale_x=20.3, scale_y=31.0, scale_out=9.7),
    ),
    "elementwise_mul": (
        dict(Scale_x=20.3, Scale_y=31.0, Scale_out=9.7),
        dict(scale_x=20.3, scale_y=31.0, scale_out=9.7),
    ),
}


@pytest.mark.parametrize("name", OLDER)
def test_an_older_op_of_codes_is_like_its_fused_form(name):
    (older, fused), slots = OLDER[name], {slot: small((8, 8), "int8") for slot in "XY"}
    expected = run_legacy_op(*onednn(f"fused_{name}", "Out", fused, **slots))
    np.testing.assert_array_equal(ir.interpret(*single_op(*onednn(name, "Out", older, **slots))), expected)


ONE = dict(X=floats(4), Scale=SCALES[2:3], ZeroPoint=SCALES[:1])
REFUSALS = {
    "floats of 8 bits": (Unsupported, case("quantize_linear", "Y", dict(qmax=448), **ONE)),
    "bit_length=1 ": (GraphError, case("fake_quantize_abs_max", attrs=dict(bit_length=1), X=floats(4))),
    "quant_axis=1": (
        GraphError,
        case("fake_channel_wise_quantize_abs_max", attrs=dict(quant_axis=1), X=floats(4)),
    ),
    "is_test=False": (Unsupported, case("fake_quantize_range_abs_max", X=floats(4), InScale=SCALES[2:3])),
    "a scale is 0": (GraphError, case("quantize", "Output", dict(Scale=0.0), Input=floats(4))),
    "transposed convolution of bytes": (
        GraphError,
        case("conv2d_transpose", "Output", Input=codes(RNG, (1, 2, 3, 3)), Filter=floats(2, 2, 1, 1)),
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_run_is_refused(message):
    kind, op = REFUSALS[message]
    with pytest.raises(kind, match=message):
        single_op(*op)


@pytest.mark.parametrize(("axis", "count"), [(-1, 1), (0, 300), (1, 64)])
def test_an_embedding_widens_only_the_rows_that_it_takes(axis, count):
    table, scales = codes(RNG, (300, 64), "int8").astype("float32"), np.abs(floats(count))
    slots = dict(X=ops.constant(table), Scale=ops.constant(scales))
    w, ids = apply_op("dequantize_linear", slots, quant_axis=axis)["Y"], ops.parameter("ids", "int64", [2, 3])
    graph = ir.Graph([ids], [apply_op("lookup_table_v2", dict(W=w, Ids=ids))["Out"]])
    optimised, given = passes.optimize(graph), [RNG.integers(0, 300, (2, 3))]
    assert all(y.type.count <= 6 * 64 for node in optimised.nodes for y in node.outputs if y.dtype == ir.F32)
    np.testing.assert_array_equal(ir.interpret(optimised, given), ir.interpret(graph, given))


@pytest.mark.parametrize(("name", "alpha", "beta"), [("relu6", 0.0, 6.0), ("hard_swish", 1 / 6, 0.5)])
def test_fused_activations_of_older_files_mean_the_same(name, alpha, beta):
    slots = dict(Input=floats(1, 4, 5, 5) * 3, Filter=floats(4, 4, 1, 1))
    newer = dict(fuse_activation=name, fuse_alpha=alpha, fuse_beta=beta, use_onednn=True, is_test=True)
    older = dict(fuse_activation=name, fuse_alpha=6.0 * (name == "relu6"))
    actual = ir.interpret(*single_op(*case("conv2d", "Output", older, **slots)))
    assert_same(actual, run_legacy_op(*case("fused_conv2d", "Output", newer, **slots)))
