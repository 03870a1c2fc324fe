"""What ONNX Runtime's quantisers, optimiser and model builders write, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from oarlock.errors import Unsupported
from tests.onnx_frontend.harness import assert_same, compiled, interpreted, onnx_runtime, parse, single_op
from tests.onnx_frontend.test_onnx_ops import byte, case, codes, f32, floats, rng

ROWS = np.int64([[4, -1], [0, 2]])


def nibbles(*shape, dtype):
    return (rng.integers(0, 16, shape) - 8 * (dtype == ml_dtypes.int4)).astype(dtype)


def gathering(data, *others, indices=ROWS, **attributes):
    """The indices are the input."""
    return case("GatherBlockQuantized", indices, data, *others, first=1, block_size=16, **attributes)


def recurrent(dtype, per_channel, *others, **attributes):
    shape = (2, 16) if per_channel else (2,)
    zeros = np.zeros(shape, dtype) if dtype == np.int8 else np.full(shape, 120, dtype)
    weights = codes(2, 6, 16, dtype=dtype) // 2, codes(2, 4, 16, dtype=dtype) // 2, floats(2, 32)
    quantisation = abs(floats(*shape)) / 90, zeros, abs(floats(*shape)) / 90, zeros
    operands = *weights, *others, *[None] * (4 - len(others)), *quantisation
    attributes |= dict(direction="bidirectional", hidden_size=4, outputs=3, open_axes=[0])
    return case("DynamicQuantizeLSTM", floats(5, 3, 6), *operands, **attributes)


def embeddings(has_segments):
    def five(make, *arguments):
        return [make(*shape) if has_segments or i != 2 else None for i, shape in enumerate(arguments)]

    tables = five(codes, (9, 8), (5, 8), (2, 8), (8,), (8,))
    scales, zeros = five(lambda: f32(rng.random() / 99), *[()] * 5), five(codes, *[()] * 5)
    segments, mask = np.int32([[0, 1, 1]]) if has_segments else None, np.int32([[1, 1, 0]])
    return case(
        "QEmbedLayerNormalization", np.int32([[8, 0, 3]]), segments, *tables, mask, *scales, *zeros, outputs=2
    )


def experts(op, *weights, **attributes):
    """Seven tokens for five experts, of which the last gets none."""
    logits = floats(7, 5) - f32([0, 0, 0, 0, 99])
    return case(op, floats(1, 7, 32), logits, *weights, k=2, open_axes=[], **attributes)


def scales(*shape):
    return abs(floats(*shape)) / 40


SWIGLU = dict(
    activation_type="swiglu", swiglu_fusion=1, activation_alpha=1.7, activation_beta=1.0, swiglu_limit=1.5
)
CASES = {
    **{
        f"rows of {bits} bits{', with zero points' * zeros}": gathering(
            codes(5, 6 * bits), floats(5, 3), *[codes(5, -(-3 * bits // 8))] * zeros, bits=bits
        )
        for bits in (2, 4, 8)
        for zeros in (0, 1)
    },
    "rows of int4": gathering(nibbles(5, 40, dtype=ml_dtypes.int4), floats(5, 3).astype(np.float16)),
    "rows of uint4": gathering(nibbles(5, 40, dtype=ml_dtypes.uint4), floats(5, 3)),
    "rows out of range": gathering(codes(5, 16), floats(5, 2), indices=np.int32([5, 1, -6])),
    "columns across their blocks": gathering(
        nibbles(3, 40, dtype=ml_dtypes.uint4),
        floats(3, 3),
        nibbles(3, 3, dtype=ml_dtypes.uint4),
        indices=ROWS * 9,
        gather_axis=1,
    ),
    **{
        f"bitsandbytes, type {kind}": case(
            "MatMulBnb4", floats(2, 3, 21), codes(53), floats(7), K=21, N=5, block_size=16, quant_type=kind
        )
        for kind in (0, 1)
    },
    "LSTM, one scale": recurrent(np.uint8, False),
    "LSTM, a scale for each gate's column": recurrent(
        np.int8, True, None, *floats(2, 2, 3, 4), floats(2, 12)
    ),
    "embeddings": embeddings(True),
    "embeddings without segments": embeddings(False),
    "where": case(
        "QLinearWhere",
        codes(3, 1) > 99,
        codes(3, 5),
        f32(0.11),
        byte(9),
        codes(5),
        f32(0.07),
        byte(99),
        f32(0.173),
        byte(7),
    ),
    "convolution, channels last": case(
        "QLinearConv",
        codes(1, 5, 6, 4),
        f32(0.1),
        byte(99),
        codes(3, 4, 2, 2),
        f32(0.01),
        byte(128),
        f32(0.37),
        byte(128),
        np.int32([5, -900, 0]),
        channels_last=1,
        pads=[1, 0, 0, 1],
    ),
    "maxima, channels last": case(
        "NhwcMaxPool", codes(1, 5, 6, 4), kernel_shape=[3, 2], strides=[2, 2], pads=[1] * 4
    ),
    **{
        f"experts with {name}, normalised={normalised}": experts(
            "MoE",
            floats(5, 16, 32) / 5,
            floats(5, 16),
            floats(5, 32, 16) / 4,
            None,
            activation_type=name,
            normalize_routing_weights=normalised,
        )
        for name, normalised in [("relu", 0), ("gelu", 1), ("silu", 0)]
    },
    "gated experts": experts(
        "MoE", floats(5, 32, 32) / 5, None, floats(5, 32, 16) / 4, floats(5, 32), **SWIGLU
    ),
    **{
        f"experts of {bits} bits, normalised={normalised}": experts(
            "QMoE",
            codes(5, 64, 4 * bits),
            scales(5, 64) / bits**2,
            floats(5, 64),
            codes(5, 32, 4 * bits),
            scales(5, 32) / bits**2,
            expert_weight_bits=bits,
            normalize_routing_weights=normalised,
            **SWIGLU,
        )
        for bits, normalised in [(4, 0), (8, 1)]
    },
    "experts in blocks": experts(
        "QMoE",
        codes(5, 64, 16),
        scales(5, 64, 2),
        None,
        codes(5, 32, 16),
        scales(5, 32, 2),
        floats(5, 32),
        None,
        None,
        None,
        codes(5, 64, 1),
        codes(5, 32, 1),
        block_size=16,
        normalize_routing_weights=1,
        **SWIGLU,
    ),
    "gated norm": case("GatedRMSNorm", floats(2, 3, 8), floats(4), floats(2, 3, 8), open_axes=[0]),
    "gated sum": case("GatedAdd", floats(2, 3, 8), floats(2, 3, 8), floats(2, 3, 1)),
    "decay and rate": case(
        "LinearAttentionGate", floats(2, 3, 4) * 20, floats(4), floats(4), floats(2, 3, 4), outputs=2
    ),
    "causal convolution": case(
        "CausalConvWithState",
        floats(2, 4, 5),
        floats(4, 1, 3),
        floats(4),
        floats(2, 4, 2),
        ndim=1,
        activation="silu",
        outputs=2,
        open_axes=[0, 2],
    ),
    "linear attention": case(
        "LinearAttention",
        floats(2, 3, 8),
        *floats(2, 2, 3, 4) / 2,
        floats(2, 2, 2, 2),
        -scales(2, 3, 2),
        scales(2, 3, 2),
        q_num_heads=4,
        kv_num_heads=2,
        state_window=0,
        outputs=2,
        open_axes=[0, 1],
    ),
    "inverse": case("Inverse", floats(2, 3, 3) + 4 * np.eye(3, dtype=f32)),
    "transposed product": case("TransposeMatMul", floats(4, 3), floats(4, 2), transA=1, alpha=0.5),
    "elements by coordinates": case("GatherND", floats(5, 3), ROWS),
    "lower triangle": case("Trilu", floats(4, 3), np.int64(-1), upper=0),
    "new axis": case("ExpandDims", floats(4, 3), np.int32(-2)),
    "range without a step": case("Range", np.array(2, f32), f32(5.5)),
}


@pytest.mark.parametrize("run", [interpreted, pytest.param(compiled, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_op_matches_onnx_runtime(name, run):
    (op, x, *constants), attributes = CASES[name]
    model = single_op(f"com.microsoft.{op}", x, *constants, **attributes)
    assert_same(run(model, {"x": x}), onnx_runtime(model, {"x": x}), atol=2e-5)


REFUSED = {
    "a third layer": (experts("MoE", *[floats(5, 32, 32), None] * 3), "only two layers"),
    "a window of states": (
        case("CausalConvWithState", floats(2, 4, 5), floats(4, 1, 3), state_window=2),
        "state_window=2",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_only_gpus_run_is_refused(name):
    ((op, x, *constants), attributes), message = REFUSED[name]
    with pytest.raises(Unsupported, match=message):
        interpreted(single_op(f"com.microsoft.{op}", x, *constants, **attributes), {"x": x})


NETWORK = """g (float[n, 3, 12, 12] x) => (float[n, 32, h, w] y) {
    stem = Conv <pads = [1, 1, 1, 1]> (x, w0)  active = Relu (stem)
    depthwise = Conv <group = 32, pads = [1, 1, 1, 1]> (active, w1)
    grouped = Conv <group = 2> (depthwise, w2)  sum = Add (grouped, active)
    largest = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (sum)
    mean = AveragePool <kernel_shape = [2, 2]> (largest)
    narrow = Conv (mean, w3)  wide = Conv (narrow, w4)
    gate = GlobalAveragePool (wide)  gated = Mul (wide, gate)
    last = Conv (gated, w5)  y = Resize <mode = "linear"> (last, "", scales)
}"""


def test_the_blocked_layout_of_the_highest_optimisation_level(tmp_path):
    import onnxruntime

    model, feeds = parse(NETWORK, 13), {"x": floats(2, 3, 12, 12)}
    filters = (32, 3, 3, 3), (32, 1, 3, 3), (32, 16, 1, 1), (20, 32, 1, 1), (32, 20, 2, 2), (32, 32, 1, 1)
    stored = {f"w{i}": floats(*shape) / 4 for i, shape in enumerate(filters)} | {"scales": f32([1, 1, 2, 2])}
    model.graph.initializer.extend(map(numpy_helper.from_array, stored.values(), stored))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path := tmp_path / "model.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    optimised = onnx.load(path)
    if not any(node.domain.endswith("nchwc") for node in optimised.graph.node):
        pytest.skip("ONNX Runtime has no blocked layout for this processor")
    assert_same(interpreted(optimised, feeds), onnx_runtime(model, feeds), atol=1e-3)
