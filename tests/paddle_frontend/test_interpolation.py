"""Lengths and positions round as in Paddle's kernels, on fixed and on free sizes."""

import itertools

import numpy as np
import paddle
import pytest

import oarlock
from oarlock import ir, ops
from oarlock.driver import pipeline
from oarlock.frontends.paddle import apply_op
from tests.paddle_frontend.oracle import (
    FORMATS,
    assert_same,
    feed,
    predictor,
    run_legacy_op,
    save_function,
    single_op,
)

METHODS = [("nearest", 2), ("nearest", 3), ("linear", 1), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2)]
ALIGNMENTS = {"corners": (True, 1), "mode 0": (False, 0), "mode 1": (False, 1)}
#: name -> (the last axis, its new length or its scale)
TARGETS = {
    "a step that rounds down": (48, 608),
    "shrinking": (706, 224),
    "a lone sample": (5, 1),
    "a lone sample by a scale": (5, 0.3),
    "from a lone sample": (1, 4),
    "a product just under 29": (100, 0.29),
    "a product that rounds to 7": (10, 0.7),
    "a product that does not round to 63": (90, 0.7),
    "no change": (5, 1.1),
    "a long axis": (530, 1.3),
    "a whole factor": (100, 3.0),
    "a whole factor that is no repeat": (9, 41.0),
}


def graph_of(method, shape, **attrs):
    x = ops.parameter("x", "float32", shape)
    return ir.Graph([x], paddle.utils.flatten(apply_op(f"{method}_interp_v2", {"X": [x]}, **attrs)["Out"]))


@pytest.mark.parametrize("alignment", ALIGNMENTS)
@pytest.mark.parametrize(("method", "rank"), METHODS)
def test_positions(method, rank, alignment):
    corners, mode = ALIGNMENTS[alignment]
    for (n, target), grows in itertools.product(TARGETS.values(), [1, 2][:rank]):
        x = feed(1, 1, *[2] * (rank - 1), n).array
        scale = [float(grows)] * (rank - 1) + [target] if isinstance(target, float) else []
        lengths = dict(zip(["out_d", "out_h", "out_w"], [-1] * 3 if scale else [2, 2 * grows, target]))
        expected = getattr(paddle._C_ops, f"{method}_interp")(
            paddle.to_tensor(x), None, None, None, "NCHW", *lengths.values(), scale, method, corners, mode
        )
        for last in n, ir.Symbol("n"):
            attrs = dict(lengths, scale=scale, align_corners=corners, align_mode=mode)
            graph = graph_of(method, [*x.shape[:-1], last], **attrs)
            assert_same(ir.interpret(graph, [x]), [expected.numpy()], 2e-6)


LESS, MORE = np.float32([0.7, 1.3]).tolist()  # a legacy program holds float32s
OPS = {
    "the first version's scale": ("bilinear_interp", {}, dict(scale=LESS)),
    "the first version's nearest": ("nearest_interp", {}, dict(scale=MORE)),
    "a scale from a tensor": ("nearest_interp_v2", dict(Scale=np.float32([LESS, MORE])), {}),
    "a size with a scale": ("bilinear_interp_v2", dict(OutSize=np.int32([10, 90])), dict(scale=[2.0, 2.0])),
    "channels last": ("nearest_interp_v2", {}, dict(scale=[MORE, LESS], data_layout="NHWC")),
    "integers": ("bilinear_interp_v2", dict(X=np.uint8([[[[0, 3, 10]]]])), dict(scale=[2.0, 4.0])),
}


@pytest.mark.parametrize("name", OPS)
def test_other_spellings(name):
    op_type, inputs, attrs = OPS[name]
    attrs = attrs | dict(align_corners=False, align_mode=0, interp_method=op_type.split("_")[0])
    case = op_type, dict(X=feed(1, 2, 10, 90).array) | inputs, attrs, ["Out"]
    assert_same(ir.interpret(*single_op(*case, ["Scale"])), run_legacy_op(*case), 2e-6)


@pytest.mark.parametrize("format", FORMATS)
def test_one_compilation_serves_every_length(format, tmp_path, monkeypatch):
    def function(x):
        resize = paddle.nn.functional.interpolate
        x = x + paddle.create_parameter([1], "float32")
        scaled = [resize(x, scale_factor=[1, scale], mode="bilinear") for scale in (0.29, 0.7, 1.1)]
        return [resize(x, [2, 608]), *scaled]

    save_function(function, [feed(1, 1, 2, -9)], format, tmp_path / "model")
    model, theirs = oarlock.load(tmp_path), predictor(tmp_path)
    monkeypatch.delattr(pipeline, "build")
    for n in 5, 10, 48, 90, 100, 608:
        feeds = {"x0": feed(1, 1, 2, n).array}
        assert_same(model.run(feeds), theirs(feeds), 2e-6)


@pytest.mark.parametrize("factor", [2, 3, 7, 32])
def test_nearest_by_a_whole_factor_is_a_repeat(factor):
    shape = [1, 1, ir.Symbol("h"), ir.Symbol("w")]
    graph = graph_of("nearest", shape, scale=np.full(2, factor), align_corners=False)
    assert [node.op for node in graph.nodes[1:]] == [ops.Repeat((1, 1, factor, factor))]
