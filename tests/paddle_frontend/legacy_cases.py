"""Legacy ops by their slots and attributes: name -> (op type, inputs, attributes, output slots).

These are the spellings and corners that old files hold and that today's Python API does not write.
"""

from itertools import product

import numpy as np

from tests.paddle_frontend.oracle import feed


def floats(*shape, **bounds):
    return feed(*shape, **bounds).array


def ints(*values, dtype="int32"):
    return np.array(values, dtype)


def case(op_type, out="Out", attrs=None, **inputs):
    return op_type, inputs, attrs or {}, out.split()


def boxes(*shape):
    corners = floats(*shape, 2, low=0, high=20)
    return np.concatenate([corners, corners + floats(*shape, 2, low=3, high=15)], -1)


X, IMAGE = floats(2, 3, 4), floats(2, 4, 5, 7)
INTS, DIVISORS = ints(7, -7, 9, -9), ints(2, 2, -4, -4)

ELEMENTWISE = {
    "Y starts at an axis": case("elementwise_add", X=X, Y=floats(3), attrs=dict(axis=1)),
    "X starts at an axis": case("elementwise_sub", X=floats(2, 3), Y=X, attrs=dict(axis=0)),
    **{f"integer {op}": case(f"elementwise_{op}", X=INTS, Y=DIVISORS) for op in ("div", "floordiv", "mod")},
    "grad_add": case("grad_add", X=X, Y=X * 2),
    "gelu by tanh": case("gelu", X=X, attrs=dict(approximate=True)),
    "softplus past its threshold": case("softplus", X=X, attrs=dict(beta=2.0, threshold=1.0)),
    "round to decimals": case("round", X=X, attrs=dict(decimals=1)),
    "hard_swish ignores its attributes": case("hard_swish", X=X, attrs=dict(offset=1.0, scale=2.0)),
    **{f"{op} by default": case(op, X=X * 3) for op in ("hard_sigmoid", "leaky_relu", "brelu", "mish")},
    "dropout by default": case("dropout", X=X, attrs=dict(is_test=True)),
    "isclose": case("isclose", Input=X, Other=X + 0.5, attrs=dict(rtol="0.5", atol="0.1")),
    "lerp": case("lerp", X=X, Y=X * X, Weight=floats(4)),
    "prelu by element": case("prelu", X=X, Alpha=floats(1, 3, 4), attrs=dict(mode="element")),
    "an int64 past float32": case("fill_constant", attrs=dict(shape=[2], dtype=3, str_value=str(2**40 + 1))),
    "minus infinity": case("fill_constant", attrs=dict(shape=[1], str_value="-inf")),
    "fill_constant_batch_size_like": case(
        "fill_constant_batch_size_like", Input=X, attrs=dict(shape=[5, -1], value=2.0, output_dim_idx=1)
    ),
}

REDUCING = {
    "unique in the order of occurrence": case("unique", "Out Index", dict(dtype=2), X=ints(7, 2, 7, -1, 2)),
    "an absent dim is 0": case("reduce_sum", X=X),
    "an empty dim is all": case("reduce_sum", X=X, attrs=dict(dim=[])),
    "reduce_all": case("reduce_max", X=X, attrs=dict(reduce_all=True, keep_dim=True)),
    "reduce_amax": case("reduce_amax", X=X, attrs=dict(dim=[-1])),
    "reduce_amin": case("reduce_amin", X=X, attrs=dict(dim=[1])),
    "int32 sums to int64": case("reduce_sum", X=INTS),
    "all": case("reduce_all", X=X > -1.5, attrs=dict(dim=[1])),
    "any": case("reduce_any", X=X > 1.5, attrs=dict(dim=[-1], keep_dim=True)),
    "mean": case("mean", X=X),
    "logsumexp": case("logsumexp", X=X, attrs=dict(axis=[1, 2], keepdim=True)),
    "arg_max takes the first": case("arg_max", X=ints(1, 5, 5, 2), attrs=dict(axis=0, dtype=2)),
    "arg_min of all": case("arg_min", X=X, attrs=dict(axis=0, flatten=True)),
    "top_k": case("top_k", "Out Indices", X=X, attrs=dict(k=2)),
    "cumsum": case("cumsum", X=X, attrs=dict(axis=1, exclusive=True, reverse=True)),
    "cumprod": case("cumprod", X=X, attrs=dict(dim=-1)),
    "norm": case("norm", "Out Norm", X=X, attrs=dict(axis=1)),
    "matmul": case("matmul", X=X, Y=floats(5, 4), attrs=dict(transpose_Y=True, alpha=0.5)),
    "mul": case("mul", X=IMAGE, Y=floats(35, 3), attrs=dict(x_num_col_dims=2)),
    "fc": case("fc", Input=X, W=floats(12, 5), Bias=floats(5), attrs=dict(activation_type="relu")),
}

SHAPING = {
    "diagonal": case("diagonal", Input=X, attrs=dict(offset=-1, axis1=1, axis2=2)),
    "frame": case("frame", X=floats(2, 9), attrs=dict(frame_length=4, hop_length=2, axis=-1)),
    "0 and -1 in a shape tensor": case("reshape2", X=X, Shape=ints(0, -1, 2), attrs=dict(shape=[24])),
    "a list of sizes wins": case("reshape2", X=X, ShapeTensor=[ints(-1), ints(0)], Shape=ints(24)),
    "flatten2": case("flatten2", X=IMAGE, attrs=dict(axis=3)),
    "squeeze2 skips other sizes": case("squeeze2", X=floats(2, 1, 3), attrs=dict(axes=[0, 1])),
    "expand": case("expand", X=X, attrs=dict(expand_times=[2, 1, 2])),
    "expand_v2 to data": case("expand_v2", X=floats(3, 1), Shape=ints(2, -1, 4)),
    "expand_as_v2": case("expand_as_v2", X=floats(3, 1), attrs=dict(target_shape=[2, 3, 4])),
    "roll": case("roll", X=X, attrs=dict(shifts=[1, -5], axis=[0, 2])),
    "reverse": case("reverse", X=X, attrs=dict(axis=[0, 2])),
    "tril": case("tril_triu", X=X, attrs=dict(lower=True, diagonal=1)),
    "shuffle_channel": case("shuffle_channel", X=IMAGE, attrs=dict(group=2)),
    "split by data": case(
        "split", "Out Out", X=X, SectionsTensorList=[ints(-1), ints(1)], attrs=dict(axis=2, sections=[-1, -1])
    ),
    "a slice that ends before it starts": case("slice", Input=X, attrs=dict(axes=[2], starts=[3], ends=[1])),
    "lookup_table": case(
        "lookup_table", W=floats(4, 3), Ids=ints([1], [3], dtype="int64"), attrs=dict(padding_idx=3)
    ),
    "index_put": case(
        "index_put", "out", x=X, indices=[ints(1, 1)], value=floats(4), attrs=dict(accumulate=True)
    ),
}


def pools():
    windows = {
        "asymmetric pads": dict(ksize=[3, 2], strides=[2, 2], paddings=[1, 0, 1, 1]),
        "ceil mode": dict(ksize=[3, 2], strides=[3, 2], paddings=[1, 0], ceil_mode=True),
        "a window larger than the input": dict(ksize=[7, 8], strides=[7, 7]),
        "global": dict(ksize=[2, 2], paddings=[1, 1], global_pooling=True),
        "VALID": dict(ksize=[2, 2], paddings=[1, 1], padding_algorithm="VALID"),
        "SAME": dict(ksize=[4, 3], strides=[2, 3], padding_algorithm="SAME"),
    }
    kinds = {"max": dict(pooling_type="max"), "avg": dict(pooling_type="avg")}
    kinds["inclusive avg"] = dict(pooling_type="avg", exclusive=False)
    for window, kind in product(windows, kinds):
        yield f"{kind} pool, {window}", case("pool2d", X=IMAGE, attrs=windows[window] | kinds[kind])


def resizes():
    targets = {
        "attributes": ({}, dict(out_h=9, out_w=4)),
        "one row": ({}, dict(out_h=1, out_w=13)),
        "a scale": ({}, dict(scale=[1.5, 0.8])),
        "OutSize with a scale": (dict(OutSize=ints(8, 9)), dict(scale=[2.0, 2.0])),
        "SizeTensor with a scale": (dict(SizeTensor=[ints(8), ints(9)]), dict(scale=[2.0, 2.0])),
    }
    aligns = {
        "corners": {},
        "mode 0": dict(align_corners=False, align_mode=0),
        "mode 1": dict(align_corners=False),
    }
    for method, target, align in product(["nearest", "bilinear", "bicubic"], targets, aligns):
        inputs, attrs = targets[target]
        attrs = attrs | aligns[align] | dict(interp_method=method)
        yield f"{method} to {target}, {align}", case(f"{method}_interp_v2", X=IMAGE, attrs=attrs, **inputs)


def convolutions():
    modes = [dict(paddings=[1, 2]), dict(paddings=[1, 0, 2, 1]), dict(padding_algorithm="SAME")]
    modes.append(dict(padding_algorithm="VALID", paddings=[1, 1]))
    steps = [dict(strides=[2, 1], dilations=[1, 2]), dict(strides=[3, 2])]
    for op, mode, step, layout in product(["conv2d", "conv2d_transpose"], modes, steps, ["NCHW", "NHWC"]):
        x = IMAGE if layout == "NCHW" else IMAGE.transpose(0, 2, 3, 1).copy()
        attrs = mode | step | dict(groups=2, data_format=layout)
        yield f"{op} {attrs}", case(op, "Output", attrs, Input=x, Filter=floats(4, 2, 3, 2))


CHANNELS = dict(Scale=floats(4), Bias=floats(4, high=3), Mean=floats(4, high=4), Variance=floats(4, low=1))
TRANSPOSED = dict(Input=IMAGE, Filter=floats(4, 2, 3, 3))
ACTIVATIONS = dict(
    relu=(0, 0), leaky_relu=(0.1, 0), relu6=(0, 6), clip=(-1, 2), swish=(1.5, 0), hard_sigmoid=(0.2, 0.5),
    hard_swish=(1 / 6, 0.5), sigmoid=(0, 0), tanh=(0, 0), abs=(0, 0), mish=(0, 0),
    gelu_tanh=(0, 0), gelu_erf=(0, 0),
)  # fmt: skip

NETWORK = {
    "swiglu": case("swiglu", "out", x=X),
    "fused rms norm": case(
        "fused_rms_norm_quant",
        "out residual_out",
        dict(
            epsilon=0.01,
            begin_norm_axis=2,
            quant_scale=-1.0,
            quant_round_type=0,
            quant_max_bound=0.0,
            quant_min_bound=0.0,
        ),
        x=X,
        bias=floats(4),
        residual=X * X,
        norm_weight=floats(4, high=3),
        norm_bias=floats(4, high=4),
    ),
    **dict(pools()),
    **dict(resizes()),
    **dict(convolutions()),
    **{
        f"fused_conv2d with {name}": case(
            "fused_conv2d",
            "Output",
            dict(fuse_activation=name, fuse_alpha=float(alpha), fuse_beta=float(beta), use_mkldnn=True),
            **dict(Input=IMAGE, Filter=floats(3, 4, 3, 3), Bias=floats(3)),
        )
        for name, (alpha, beta) in ACTIVATIONS.items()
    },
    "conv2d_transpose_bias": case(
        "conv2d_transpose_bias", "Output", dict(use_mkldnn=True, is_test=True), Bias=floats(2), **TRANSPOSED
    ),
    "output_padding undoes the crop": case(
        "conv2d_transpose",
        "Output",
        dict(strides=[3, 3], paddings=[1, 0], output_padding=[2, 1]),
        **TRANSPOSED,
    ),
    "output_size wins": case(
        "conv2d_transpose",
        "Output",
        dict(strides=[2, 2], output_padding=[1, 0], output_size=[11, 16]),
        **TRANSPOSED,
    ),
    "float64 conv2d": case(
        "conv2d", "Output", Input=IMAGE.astype("f8"), Filter=floats(3, 4, 3, 3).astype("f8")
    ),
    "NDHWC conv3d": case(
        "conv3d",
        "Output",
        dict(data_format="NDHWC", strides=[1, 2, 1], paddings=[1, 0, 0, 1, 2, 0]),
        **dict(Input=floats(2, 3, 4, 5, 4), Filter=floats(3, 4, 2, 2, 3)),
    ),
    "the first nearest_interp": case(
        "nearest_interp", X=IMAGE, attrs=dict(scale=2.0, interp_method="nearest")
    ),
    "the first bilinear_interp": case("bilinear_interp", X=IMAGE, attrs=dict(out_h=8, out_w=9)),
    "is_test selects the stored statistics": case("batch_norm", "Y", dict(is_test=True), X=IMAGE, **CHANNELS),
    "batch_norm in training": case("batch_norm", "Y", X=IMAGE, **CHANNELS),
    "affine_channel": case(
        "affine_channel", X=IMAGE, Scale=floats(4), Bias=floats(4, high=3), attrs=dict(data_layout="NCHW")
    ),
    "lrn": case("lrn", X=IMAGE, attrs=dict(n=3, alpha=0.5)),
    "softmax in NHWC": case("softmax", X=IMAGE, attrs=dict(data_format="NHWC", axis=1)),
    "transfer to NCHW of what is NCHW": case(
        "transfer_layout", X=IMAGE, attrs=dict(src_layout=0, dst_layout=2)
    ),
    "grid_sampler": case("grid_sampler", "Output", X=IMAGE, Grid=floats(2, 3, 3, 2)),
    "nearest grid_sampler on ties": case(
        "grid_sampler",
        "Output",
        dict(mode="nearest"),
        X=floats(1, 1, 5, 5),
        Grid=np.float32([[[[-0.75, -0.25], [0.25, 0.75]]]]),
    ),
    **{
        f"{op} on axis {axis}": case(
            op, "Y", dict(quant_axis=axis), X=x, Scale=scale, ZeroPoint=np.zeros_like(scale)
        )
        for op, x in [("quantize_linear", X), ("dequantize_linear", np.rint(X * 60))]
        for axis, scale in [(-1, np.float32([1.5])), (1, np.float32([1.5, 2, 0.5]))]
    },
}

NMS = dict(score_threshold=0.3, nms_top_k=12, keep_top_k=14)
DENSE = dict(BBoxes=boxes(2, 30), Scores=floats(2, 3, 30, low=0, high=1))
THREE = "Out Index NmsRoisNum"
PROPOSALS = dict(
    Scores=floats(2, 3, 4, 5),
    BboxDeltas=floats(2, 12, 4, 5) / 4,
    ImShape=np.float32([[30, 28], [20, 25]]),
    Anchors=boxes(4, 5, 3),
    Variances=floats(4, 5, 3, 4, low=0.5),
)

DETECTION = {
    "multiclass_nms": case("multiclass_nms", "Out", NMS, **DENSE),
    "multiclass_nms3": case("multiclass_nms3", THREE, NMS, **DENSE),
    "multiclass_nms3 in pixels, adaptive": case(
        "multiclass_nms3",
        THREE,
        NMS | dict(normalized=False, nms_threshold=0.7, nms_eta=0.7, background_label=-1),
        **DENSE,
    ),
    "multiclass_nms3 without limits": case(
        "multiclass_nms3", THREE, NMS | dict(nms_top_k=-1, keep_top_k=-1), **DENSE
    ),
    "multiclass_nms3 that finds nothing": case(
        "multiclass_nms3", THREE, NMS | dict(score_threshold=2.0), **DENSE
    ),
    "multiclass_nms3 with a box for each class": case(
        "multiclass_nms3",
        THREE,
        NMS | dict(keep_top_k=6, background_label=2),
        **dict(BBoxes=boxes(30, 3), Scores=floats(30, 3, low=0, high=1), RoisNum=ints(18, 0, 12)),
    ),
    **{
        f"matrix_nms, {decay}": case(
            "matrix_nms",
            "Out Index RoisNum",
            NMS | dict(post_threshold=0.4, use_gaussian=decay == "Gaussian"),
            **DENSE,
        )
        for decay in ("linear", "Gaussian")
    },
    **{
        f"generate_proposals {attrs}": case(
            "generate_proposals_v2",
            "RpnRois RpnRoiProbs RpnRoisNum",
            dict(pre_nms_topN=40, post_nms_topN=12, nms_thresh=0.3, min_size=4.0, eta=1.0) | attrs,
            **PROPOSALS,
        )
        for attrs in ({}, dict(pixel_offset=False, pre_nms_topN=100), dict(min_size=500.0))
    },
}


CASES = ELEMENTWISE | REDUCING | SHAPING | NETWORK | DETECTION
