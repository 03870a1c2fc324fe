"""Legacy ops at their edges: name -> (op type, inputs, attributes, output slots).

Each element of a result is judged by itself. The graphs of `EXACT` must give Paddle's very bits.
"""

from itertools import product

import numpy as np
from numpy import inf, nan

from tests.paddle_frontend.legacy_cases import THREE, X, case, floats, ints


def vector(*values, dtype="float32"):
    return np.array(values, dtype)


def pairs(values):
    return dict(zip("XY", np.meshgrid(values, values)))


CORNERS = vector(0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, -3, 6, 20, -20, 24, 80, -80, nan)
SPECIAL = vector(0, 1e-20, 1e-14, 0.1, 1, -2, 1e20, inf, -inf, nan)
ACTIVATIONS = "brelu celu elu hard_shrink hard_sigmoid hard_swish leaky_relu logit relu6 round selu sigmoid"
ACTIVATIONS += " sign silu softshrink softsign stanh tanh thresholded_relu"

ELEMENTS = {
    **{f"{op} of special values": case(op, **pairs(SPECIAL)) for op in ("equal", "not_equal", "less_equal")},
    **{
        f"{op} of special values": case(f"elementwise_{op}", **pairs(SPECIAL))
        for op in ("div", "max", "min", "fmax", "fmin")
    },
    "equal_all within 1e-15": case("equal_all", X=vector(0, 1), Y=vector(1e-20, 1)),
    "isclose of special values": case(
        "isclose",
        attrs=dict(rtol="0.5", atol="0.1"),
        **dict(zip(["Input", "Other"], pairs(SPECIAL).values())),
    ),
    **{
        f"round to {decimals} decimals, on halves": case(
            "round", X=vector(*np.arange(-200, 200) * 0.5 * 10.0**-decimals), attrs=dict(decimals=decimals)
        )
        for decimals in (-5, -1, 2)
    },
    **{
        f"a cast to {name} wraps around": case(
            "cast", X=vector(-200, -1.5, 127.9, 255, 256, 300, 70000), attrs=dict(in_dtype=5, out_dtype=code)
        )
        for name, code in dict(uint8=20, int8=21, int16=1).items()
    },
    **{f"{op} of bools": case(f"elementwise_{op}", **pairs([False, True])) for op in ("add", "mul")},
    "a scale of bools": case("scale", X=X > 0, attrs=dict(scale=2.5)),
    "a negative bias for uint8": case("scale", X=ints(0, 9, dtype="uint8"), attrs=dict(scale=2.7, bias=-1.5)),
    "the mean of bools": case("reduce_mean", X=X > 1, attrs=dict(dim=[-1])),
    "the mean of integers is rounded": case("reduce_mean", X=ints(2**30, 2**30, 4, 0)),
    **{
        f"{op} passes over NaN": case(
            op, X=vector([1, nan, 3], [nan, 2, 1], [nan, nan, nan]), attrs=dict(axis=1)
        )
        for op in ("arg_max", "arg_min")
    },
    **{
        f"{op} of a scalar": case(op, out, X=np.array(2, "float32"))
        for op, out in dict(cumsum="Out", argsort="Out Indices", top_k_v2="Out Indices").items()
    },
    "addmm without Input": case(
        "addmm", Input=vector([nan, inf]), X=vector([1]), Y=vector([1, 2]), attrs=dict(Beta=0.0)
    ),
    "addmm without the product": case(
        "addmm", Input=vector([1, 3]), X=vector([nan]), Y=vector([1, 2]), attrs=dict(Alpha=0.0)
    ),
}

SHAPES = {
    **{
        f"a reshape of {old} to {new}": case("reshape2", X=np.zeros(old, "float32"), attrs=dict(shape=new))
        for old, new in [((0, 3, 4), [3, 0]), ((2, 0, 4), [0, 0, 4]), ((0, 3, 4), [-1, 4])]
    },
    "an empty tensor takes a 0 from data": case(
        "reshape2", X=np.zeros((3, 0), "float32"), Shape=ints(0, 3), attrs=dict(shape=[0, 3])
    ),
    "gather_nd by no coordinates": case("gather_nd", X=X, Index=np.zeros((2, 0), "int32")),
    "scatter_nd_add by no coordinates": case(
        "scatter_nd_add", X=np.rint(X[0]), Index=np.zeros((2, 0), "int32"), Updates=np.rint(X)
    ),
    "a mask of fractional lengths": case("sequence_mask", "Y", dict(out_dtype=3), X=vector(1.5, 0, 2)),
    "unfold of an input short of one window": case(
        "unfold",
        "Y",
        dict(kernel_sizes=[6, 3], strides=[2, 3], paddings=[0] * 4, dilations=[1, 3]),
        X=floats(1, 2, 5, 5),
    ),
    "a mask of no sequences": case("sequence_mask", "Y", dict(out_dtype=3), X=ints()),
    "0.29 of 100 channels": case(
        "temporal_shift", X=floats(2, 100, 1, 1), attrs=dict(seg_num=2, shift_ratio=0.29)
    ),
    **{
        f"a slice {start}:{end}:{step}": case(
            "strided_slice",
            Input=vector(*range(5)),
            attrs=dict(axes=[0], starts=[start], ends=[end], strides=[step], infer_flags=[1]),
        )
        for start, end, step in product([-7, -1, 2**31 - 1], [1 - 2**31, -1, 7], [-1, 2])
    },
}


def ranges():
    bounds = [
        (0, 0.3, 0.1),
        (0, 0.6, 0.2),
        (1, 1.3, 0.1),
        (0, 100, 0.1),
        (5, 1, -0.4),
        (0, 5.5, 1),
        (3, 1, 1),
    ]
    for (start, end, step), dtype in product(bounds, ["float32", "float64"]):
        slots = {slot: vector(v, dtype=dtype) for slot, v in dict(Start=start, End=end, Step=step).items()}
        yield f"range({start}, {end}, {step}) in {dtype}", case("range", **slots)
    spans = [(0, 1, 50), (-1, 1, 7), (0.1, 0.7, 11), (0, 30, 23), (-40, 2, 39), (2, 3, 1), (2, 3, 0)]
    for (start, stop, n), (dtype, code) in product(spans, dict(float32=5, float64=6, int32=2).items()):
        slots = dict(Start=vector(start), Stop=vector(stop), Num=ints(n))
        yield f"linspace({start}, {stop}, {n}) in {dtype}", case("linspace", attrs=dict(dtype=code), **slots)


def quantisers():
    scales = vector(0, 1e-35, 0.7, 3)
    halves = (np.arange(-130, 130, dtype="float32") + 0.5) / 127 * np.maximum(scales, 1e-6)[:, None]
    slots = dict(X=np.pad(halves, [(0, 0), (1, 0)]), Scale=scales, ZeroPoint=scales * 0)
    for rounding in 0, 1:
        attrs = dict(quant_axis=0, round_type=rounding)
        yield (
            f"quantize_linear on halves, round_type {rounding}",
            case("quantize_linear", "Y", attrs, **slots),
        )
    yield "dequantize_linear rounds in Paddle's order", case("dequantize_linear", "Y", **slots)
    zero = dict(X=vector(0, 1, -1), Scale=vector(0), ZeroPoint=vector(0))
    yield "quantize_linear with a zero scale", case("quantize_linear", "Y", dict(quant_axis=-1), **zero)


def pools():
    """Seeded windows, many of which lie in the padding or past it."""
    rng = np.random.default_rng(0)
    five = vector(1, 2, 3, 4, 5).reshape(1, 1, 1, 5)
    past = dict(ksize=[1, 1], strides=[1, 3], ceil_mode=True, pooling_type="avg")
    yield "an average past the end", case("pool2d", X=five, attrs=past)
    short = dict(ksize=[1, 8], strides=[1, 3], ceil_mode=True, pooling_type="max")
    yield "a ceil-mode window far longer than the input", case("pool2d", X=five, attrs=short)
    masked = vector(-inf, -inf, -inf, 1).reshape(1, 2, 1, 2)
    for attrs in {}, dict(global_pooling=True):
        yield (
            f"the maximum of -inf {attrs}",
            case("pool2d", X=masked, attrs=attrs | dict(ksize=[1, 2], pooling_type="max")),
        )
    for kind, ceil_mode, _ in product(["max", "avg", "inclusive", "indices"], [False, True], range(6)):
        ksize, strides, paddings = (
            rng.integers(*span).tolist() for span in [(1, 4, 2), (1, 6, 2), (0, 4, 4)]
        )
        x = rng.integers(-3, 4, (1, 2, *rng.integers(3, 7, 2))).astype("float32")
        attrs = dict(ksize=ksize, strides=strides, paddings=paddings, ceil_mode=ceil_mode)
        if kind == "indices":
            op = case("max_pool2d_with_index", "Out Mask", attrs | dict(paddings=paddings[:2]), X=x)
        else:
            attrs |= dict(pooling_type="max" if kind == "max" else "avg", exclusive=kind == "avg")
            attrs |= dict(data_format=str(rng.choice(["NCHW", "NHWC"])))
            op = case("pool2d", X=x if attrs["data_format"] == "NCHW" else np.moveaxis(x, 1, -1), attrs=attrs)
        yield f"{kind} pool {ksize} by {strides} in {paddings}, {ceil_mode=}", op


def suppressions():
    """Seeded boxes on a grid of 4 by 4, so that many are equal, touch, have no area or are inside out."""
    rng = np.random.default_rng(0)
    for number, (normalized, threshold) in enumerate(product([True, False], [0.0, 0.25, 1 / 3, 1.0] * 2)):
        corners = rng.integers(0, 4, (2, 8, 4)).astype("float32")
        if number % 8 < 4:
            corners[..., 2:] = corners[..., :2] + corners[..., 2:] // 2
        tied, distinct = rng.integers(1, 4, (2, 2, 8)) / 4, rng.uniform(0.1, 1, (2, 2, 8))
        limits = dict(score_threshold=0.25, nms_top_k=7, keep_top_k=9, background_label=-1)
        limits["normalized"] = normalized
        yield (
            f"multiclass_nms3 of degenerate boxes {number}",
            case(
                "multiclass_nms3",
                THREE,
                limits | dict(nms_threshold=threshold),
                **dict(BBoxes=corners, Scores=tied.astype("float32")),
            ),
        )
        yield (
            f"matrix_nms of degenerate boxes {number}",
            case(
                "matrix_nms",
                "Out Index RoisNum",
                limits | dict(use_gaussian=number % 2 == 1, post_threshold=0.0),
                **dict(BBoxes=corners, Scores=distinct.astype("float32")),
            ),
        )
        yield (
            f"nms of degenerate boxes {number}",
            case("nms", "KeepBoxesIdxs", dict(iou_threshold=threshold), Boxes=corners[0]),
        )
        yield (
            f"generate_proposals with ties {number}",
            case(
                "generate_proposals_v2",
                "RpnRois RpnRoiProbs RpnRoisNum",
                dict(pre_nms_topN=-1, post_nms_topN=5, min_size=0.0, eta=1.0)
                | dict(nms_thresh=threshold or 0.7, pixel_offset=not normalized),
                Scores=tied[:, 0].astype("float32").reshape(2, 1, 2, 4),
                BboxDeltas=np.zeros((2, 4, 2, 4), "float32"),
                ImShape=vector([3, 3], [5, 5]),
                Anchors=corners[0].reshape(2, 4, 1, 4),
                Variances=np.ones((2, 4, 1, 4), "float32"),
            ),
        )


ALL = dict(score_threshold=0.0, nms_top_k=-1, keep_top_k=-1, background_label=-1)
POINTS = dict(BBoxes=np.ones((1, 2, 4), "float32"), Scores=vector([[0.9, 0.8]]))

BOXES = {
    "multiclass_nms3 of two boxes without area": case("multiclass_nms3", THREE, ALL, **POINTS),
    "multiclass_nms that finds nothing": case(
        "multiclass_nms", "Out", ALL | dict(score_threshold=1.0), **POINTS
    ),
    "prior_box in float32": case(
        "prior_box",
        "Boxes Variances",
        dict(min_sizes=[30.0, 7.7], max_sizes=[60.0, 9.1], aspect_ratios=[2.0, 3.0], variances=[0.1] * 4),
        **dict(Input=floats(1, 1, 3, 5), Image=floats(1, 1, 70, 90)),
    ),
}

EXACT = ELEMENTS | SHAPES | BOXES | dict(ranges()) | dict(quantisers())

MASKED = vector([0, -1, -63, -100, -inf], [5, 5, -1e9, 4, 0])
CLOSE = {
    **{f"{op} at its corners": case(op, X=CORNERS) for op in ACTIVATIONS.split()},
    "logit with crossed bounds": case("logit", X=CORNERS, attrs=dict(eps=0.6)),
    **{
        f"conv2d of an input short of one window, {attrs}": case(
            "conv2d", "Output", attrs, Input=floats(1, 2, 5, 5, low=0), Filter=floats(3, 2, 6, 3, low=0)
        )
        for attrs in (dict(strides=[2, 1]), dict(strides=[3, 3], dilations=[1, 3]))
    },
    "atan2 of integers": case("atan2", X1=ints(0, 1, -2), X2=ints(-1, 0, 3)),
    **{
        f"{op} of masked logits on axis {axis}": case(
            op, X=np.moveaxis(MASKED, 1, axis), attrs=dict(axis=axis)
        )
        for op, axis in product(["softmax", "log_softmax"], [0, 1])
    },
    "batch_norm of a lone pixel": case(
        "batch_norm",
        "Y",
        X=floats(1, 2, 1, 1),
        **dict(Scale=vector(2, 3), Bias=vector(1, 1), Mean=vector(0, 0), Variance=vector(1, 1)),
    ),
    "yolo_box at its threshold, saturated and NaN": case(
        "yolo_box",
        "Boxes Scores",
        dict(anchors=[10, 13], class_num=1, conf_thresh=0.5, scale_x_y=1.05),
        X=np.tile(vector(0, 100, -100, nan), (1, 6, 1, 1)),
        ImgSize=ints([333, 500]),
    ),
    **dict(pools()),
    **dict(suppressions()),
}
