"""Legacy ops one at a time, through `apply_op`, against Paddle's executor."""

import numpy as np
import pytest

import oarlock
from oarlock import ir, ops
from oarlock.errors import GraphError, ModelFileError, Unsupported
from oarlock.frontends.paddle import Block, Operation, Program, Variable, apply_op, supported_ops, to_graph
from oarlock.frontends.paddle.importer import STRUCTURAL_OPS
from oarlock.frontends.paddle.registry import spelling_of
from tests.paddle_frontend.legacy_cases import CASES, CHANNELS, IMAGE, TRANSPOSED, X, case, floats
from tests.paddle_frontend.oracle import assert_same, run_legacy_op, single_op


@pytest.mark.parametrize("name", CASES)
def test_the_graph_means_what_paddle_computes(name):
    graph, arrays = single_op(*CASES[name])
    ir.verify(graph)
    assert_same(ir.interpret(graph, arrays), run_legacy_op(*CASES[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_compiled_op_computes_it(name):
    graph, arrays = single_op(*CASES[name])
    assert_same(oarlock.compile(graph).run(arrays), run_legacy_op(*CASES[name]))


# name -> (the forward op, the slots to differentiate)
GRADIENTS = {
    "conv2d": (
        case("conv2d", "Output", dict(strides=[2, 1]), **TRANSPOSED | dict(Filter=floats(3, 4, 3, 3))),
        "Input Filter",
    ),
    "conv2d_transpose": (
        case("conv2d_transpose", "Output", dict(strides=[2, 1]), **TRANSPOSED),
        "Input Filter",
    ),
    "elementwise_add": (case("elementwise_add", X=X, Y=floats(3), attrs=dict(axis=1)), "X Y"),
    "batch_norm": (case("batch_norm", "Y", X=IMAGE, **CHANNELS), "X Scale Bias"),
    "max pool2d": (case("pool2d", X=IMAGE, attrs=dict(ksize=[2, 3], pooling_type="max")), "X"),
    "avg pool2d": (
        case("pool2d", X=IMAGE, attrs=dict(ksize=[2, 3], pooling_type="avg", paddings=[1, 1])),
        "X",
    ),
    "relu": (case("relu", X=X), "X"),
    "reshape2": (case("reshape2", X=X, attrs=dict(shape=[4, -1])), "X"),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_ops_match_paddle(name):
    (op_type, inputs, attrs, (result,)), wrt = GRADIENTS[name]
    (y,) = run_legacy_op(op_type, inputs, attrs, [result])
    dy = floats(*y.shape, high=5)
    _, *expected = run_legacy_op(op_type, inputs, attrs, [result], dy, wrt.split())
    slots = {"relu": {"Out": y}, "reshape2": {"XShape": np.empty((0, *X.shape), "float32")}}.get(name, inputs)
    gradients = [f"{slot}@GRAD" for slot in wrt.split()]
    graph, arrays = single_op(f"{op_type}_grad", {**slots, f"{result}@GRAD": dy}, attrs, gradients)
    assert_same(ir.interpret(graph, arrays), expected)


# op type -> (attributes, mean, standard deviation)
RANDOM = {
    "gaussian_random": (dict(mean=1.0, std=2.0), 1, 2),
    "uniform_random": (dict(min=-1.0, max=5.0), 2, 3**0.5),
    "randint": (dict(low=-2, high=3), 0, 2**0.5),
}


@pytest.mark.parametrize("op_type", RANDOM)
def test_random_ops_draw_from_their_distribution(op_type):
    attrs, mean, deviation = RANDOM[op_type]
    (y,) = ir.interpret(*single_op(op_type, {}, dict(attrs, shape=[200, 100], seed=7), ["Out"]))
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.05)


def transposed(**attrs):
    return case("conv2d_transpose", "Output", attrs, **TRANSPOSED)


REFUSALS = {
    "groups=3 does not divide": (GraphError, transposed(groups=3)),
    r"output_size \[13, 15\] must exceed \[11, 15\]": (
        GraphError,
        transposed(strides=[2, 2], output_size=[13, 15]),
    ),
    r"output_padding \[1, 1\] must be below": (GraphError, transposed(output_padding=[1, 1])),
    r"paddings \[1, 2, 3\] do not fit": (GraphError, transposed(paddings=[1, 2, 3])),
    r"strides \[0, 1\] do not fit": (GraphError, transposed(strides=[0, 1])),
    "padding_algorithm='FULL'": (GraphError, transposed(padding_algorithm="FULL")),
    "data_format='CHWN'": (GraphError, transposed(data_format="CHWN")),
    "activation 'cube'": (Unsupported, transposed(fuse_activation="cube")),
    "Filter is required": (ModelFileError, case("conv2d", "Output", Input=IMAGE)),
    "do not broadcast on axis 2": (GraphError, case("elementwise_add", X=X, Y=floats(3))),
    "axis=2 does not place": (GraphError, case("elementwise_add", X=X, Y=floats(3, 4), attrs=dict(axis=2))),
    "is_test=False asks for random masks": (Unsupported, case("dropout", X=X)),
    "its input Extra": (Unsupported, case("relu", X=X, Extra=X)),
    "its attribute fused_reshape_Out": (
        Unsupported,
        case("matmul", X=X[0].T, Y=X[0], attrs=dict(fused_reshape_Out=[16])),
    ),
    "too many parts": (GraphError, case("unstack", "Y", X=X, attrs=dict(num=2**31 - 1))),
    "fused_output_scale=2": (Unsupported, case("relu", X=X, attrs=dict(fused_output_scale=2.0))),
    "rank 4": (GraphError, case("transfer_layout", X=X, attrs=dict(dst_layout=1))),
    "dst_layout=0": (GraphError, case("transfer_layout", X=IMAGE, attrs=dict(src_layout=1, dst_layout=0))),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_op_is_refused_with_its_name_and_the_value(message):
    kind, op = REFUSALS[message]
    with pytest.raises(kind, match=message) as caught:
        single_op(*op)
    assert op[0] in caught.value.where


def test_trailing_ones_of_an_operand_may_overhang_the_end():
    """Against NumPy: Paddle accepts this, but corrupts its heap."""
    y = floats(4, 1)
    assert_same(
        ir.interpret(*single_op(*case("elementwise_mul", X=X, Y=y, attrs=dict(axis=2)))), [X * y[:, 0]]
    )


def test_attributes_that_steer_only_paddles_kernels_are_skipped():
    x = ops.parameter("x", "float32", [2])
    y = apply_op("relu", {"X": x}, use_cudnn=True, op_role=0, x_data_format="", fuse_activation="")["Out"]
    assert y.shape == (2,)


def test_one_error_lists_every_missing_op():
    chain = [Operation(op_type, {"X": ["x"]}, {"Out": ["x"]}) for op_type in ("svd", "relu", "qr", "svd")]
    program = Program(Block(chain), [Variable("x", ir.F32, (2, 2))], [("x", "x")])
    with pytest.raises(Unsupported, match=r"qr, svd \(2 uses\)"):
        to_graph(program)


# Attributes without an effect on an inference result, by the reason.
WITHOUT_EFFECT = {
    "bookkeeping": "op_role op_role_var op_namescope op_callstack op_device with_quant_attr",
    "where and how it runs": "force_cpu place place_type dst_place_type use_cudnn use_mkldnn use_quantizer"
    " mkldnn_data_type force_fp32_output im2col_step output_format head_number",
    "training": "is_test momentum seed entry entry_config epmap grad_inplace height_sections is_distributed"
    " is_sparse remote_prefetch slot table_class table_names trainer_id moving_rate window_size",
    "told by the operands or the op type": "dtype in_dtype hidden_size input_size infer_flags interp_method"
    " output_size qmin return_counts return_index return_inverse unpooling_type",
    "our result satisfies either value": "sorted stable allow_out_of_range",
    "refused through diag_num": "diag_step diag_val",
    "refused through quant_scale": "quant_max_bound quant_min_bound quant_round_type",
}
IGNORED_BY_PADDLE = {
    "offset": ["hard_swish"],
    "scale": ["hard_swish"],
    "threshold": ["hard_swish"],
    "epsilon": ["p_norm"],
    "is_arithmetic": ["bitwise_left_shift"],
    "round_type": ["dequantize_linear"],
    "data_format": ["transpose", "unpool"],
}


def test_every_attribute_that_paddle_declares_is_read_or_known_to_have_no_effect():
    from paddle.base.framework import get_all_op_protos

    dropped = {}
    for proto in sorted(get_all_op_protos(), key=lambda proto: proto.type):
        if proto.type in supported_ops() and proto.type not in STRUCTURAL_OPS:
            mapper = spelling_of(proto.type)
            read = " ".join([*mapper.parameters, *mapper.sources.values(), *WITHOUT_EFFECT.values()]).split()
            for name in {attr.name for attr in proto.attrs} - set(read):
                dropped.setdefault(name, []).append(proto.type)
    assert dropped == IGNORED_BY_PADDLE
