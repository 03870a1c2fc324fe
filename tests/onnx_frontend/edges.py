"""Draws of single ops, with attributes and values at the edges of what they take.

They leave out the cases in which we differ from ONNX Runtime on purpose, which docs/onnx.md lists.
"""

import numpy as np

f32, i64 = np.float32, np.int64
LARGEST = 2**63 - 1
FLOATS = [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, -3, 6, 0.1, 20, -20, 100, -100, 1e30, -1e30]
NOT_FINITE = [np.inf, -np.inf, np.nan]
FAMILIES = {}


def family(function):
    FAMILIES[function.__name__] = function
    return function


def case(*operands, **attributes):
    """The arguments of `single_op`."""
    return operands, {name: value for name, value in attributes.items() if value is not None}


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def word(self, words):
        return self.pick(*words.split())

    def flag(self):
        return self.pick(0, 1)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, low, high, count):
        return [self.int(low, high) for _ in range(count)]

    def shape(self, rank=None, empty=True):
        sizes = [0] * empty + [1, 1, 2, 2, 3, 3, 4, 5]
        return [self.pick(*sizes) for _ in range(self.int(1, 3) if rank is None else rank)]

    def axis(self, x):
        return self.int(-x.ndim, x.ndim - 1)

    def axes(self, x):
        chosen = self.rng.permutation(x.ndim)[: self.int(1, x.ndim)]
        return [int(axis) - x.ndim * self.flag() for axis in chosen]

    def among(self, values, shape, dtype=f32):
        return np.asarray(self.rng.choice(np.array(values, dtype), shape))

    def noise(self, *shape):
        return np.asarray(self.rng.standard_normal(shape), f32)

    def ties(self, shape, dtype=f32):
        return self.among([-2, -1, 0, 1, 1, 3], shape, dtype)

    def extremes(self, shape, dtype=f32):
        if np.dtype(dtype).kind == "f":
            return self.among(FLOATS + NOT_FINITE, shape, dtype)
        info = np.iinfo(dtype)
        return self.among([info.min, info.max, 0, 1, 2, 7, *[-1, -2, -7] * (info.min < 0)], shape, dtype)

    def counting(self, shape):
        return np.arange(1, np.prod(shape, dtype=int) + 1, dtype=f32).reshape(shape)


@family
def unary(d):
    names = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cosh Erf Exp Floor Log Sigmoid Sign Sinh Sqrt Tanh "
    names += "HardSwish IsNaN Mish Neg Reciprocal Relu Round Softplus Softsign Selu Gelu"
    return case(d.word(names), d.extremes([40]))


@family
def activation(d):
    x, number = d.extremes([40]), d.pick(0.0, 0.5, 1.0, -1.0, 3.0)
    return d.pick(
        case(d.word("LeakyRelu Elu ThresholdedRelu Selu"), x, alpha=number),
        case("Celu", x, alpha=number or None),
        case("HardSigmoid", x, alpha=number, beta=d.pick(0.0, 0.5)),
        case("Shrink", x, lambd=abs(number), bias=d.pick(0.0, 1.5)),
        case("Gelu", x, approximate="tanh"),
        case("PRelu", x, d.among([0, 0.5, -1, 2], [40])),
        case("IsInf", x, detect_negative=d.flag(), detect_positive=d.flag()),
        case("Clip", x, *(d.pick(None, f32(-1), f32(2), f32(np.inf), f32(-np.inf)) for _ in range(2))),
        case("Clip", x, opset=10, min=d.pick(None, 2.0), max=d.pick(None, 1.0)),
        case("Dropout", x, opset=d.pick(7, 10)),
        case("Dropout", x, outputs=2),
    )


@family
def binary(d):
    dtype = d.pick(f32, f32, np.int32, i64, np.uint8, np.int8)
    a, b = d.extremes([40], dtype), d.extremes(d.pick([40], []), dtype)
    name = d.word("Add Sub Mul Div Mod Min Max Equal Less LessOrEqual Greater GreaterOrEqual")
    if name in ("Div", "Mod") and dtype != f32:  # the processor traps on these
        b = np.where((b == 0) | (b.astype(i64) == -1), dtype(3), b)
    return case(name, a, b, fmod=int(dtype == f32 or d.flag()) if name == "Mod" else None)


@family
def power(d):
    base = d.pick(d.among([*FLOATS, np.inf, np.nan], [40]), d.ties([40], np.int32), d.ties([40], i64))
    shape = d.pick([40], [])
    floats = d.among([0, 0.5, -0.5, 1, 2, 3, -1] if base.dtype == f32 else [0, 1, 2, 3], shape)
    return case("Pow", base, d.pick(floats, d.among([0, 1, 2, 3, 5], shape, i64)))


@family
def cast(d):
    sources = [d.extremes([30], dtype) for dtype in (np.int8, np.uint8, np.int32, i64, np.uint64)]
    small = d.among([0, 0.5, 0.99, 1.5, 2.5, 100.7], [30])
    return d.pick(
        case("Cast", d.pick(*sources, small), to=d.int(1, 7)),
        case("Cast", d.pick(*sources, d.extremes([30])), to=d.pick(1, 9, 10, 11)),
        case("Cast", -small, to=d.pick(6, 7)),
        case("BitShift", sources[1], d.among([0, 1, 7], [30], np.uint8), direction=d.word("LEFT RIGHT")),
    )


@family
def reduction(d):
    name = "Reduce" + d.word("Sum Mean Prod Max Min L1 L2 SumSquare LogSum LogSumExp")
    shape = d.shape(empty=name != "ReduceMean")
    integers = d.ties(shape, f32 if "Log" in name else np.int32)
    x = d.pick(d.ties(shape), integers, d.among([1, 200, -200, np.inf, -np.inf], shape))
    axes, flags = d.pick(d.axes(x), d.axes(x), []), dict(keepdims=d.flag())
    old = case(name, x, opset=11, axes=axes or None, **flags)
    return d.pick(old, case(name, x, i64(axes), noop_with_empty_axes=d.flag(), **flags))


@family
def along_an_axis(d):
    shape = d.shape(empty=False)
    x = d.pick(d.ties(shape), d.among([0, 1, 1e4, -1e4, -np.inf], shape))
    axis, count = d.axis(x), i64([d.int(0, 2)])
    return d.pick(
        case(d.word("ArgMax ArgMin"), x, axis=axis, keepdims=d.flag(), select_last_index=d.flag()),
        case(d.word("Softmax LogSoftmax Hardmax"), x, axis=axis, opset=d.pick(11, 13)),
        case("CumSum", x, i64(axis), exclusive=d.flag(), reverse=d.flag()),
        case("TopK", x, count, axis=axis, largest=d.flag(), outputs=2),
        case("Unique", x, axis=d.pick(None, axis), sorted=d.flag(), outputs=4, open_axes=[axis % x.ndim]),
        case("Compress", x, d.among([0, 1], [d.int(0, x.shape[axis])], bool), axis=d.pick(None, axis)),
        case("LpNormalization", d.ties(shape), axis=axis, p=d.int(1, 2)),
    )


@family
def slicing(d):
    x = d.counting(d.shape())
    axes = d.axes(x)
    bounds = [*range(-7, 8), LARGEST, -LARGEST, -LARGEST - 1, 2**31 - 1, -(2**31)]
    steps = [1, 1, -1, -1, 2, -2, 7, -7, LARGEST, -LARGEST]
    starts, ends, steps = (d.among(values, len(axes), i64) for values in (bounds, bounds, steps))
    return case("Slice", x, starts, ends, i64(axes), steps)


@family
def padding(d):
    mode = d.word("constant edge reflect wrap")
    x = d.counting(d.shape(empty=mode == "constant"))
    axes = d.axes(x)
    pads = i64(d.ints(-2, d.pick(2, 7), 2 * len(axes)))
    return case("Pad", x, pads, d.pick(None, f32(9)), i64(axes), mode=mode)


@family
def reshaping(d):
    x = d.counting(d.shape())
    axis = d.axis(x)
    n, parts = x.shape[axis], d.int(1, 4)
    cut = d.int(0, n)
    return d.pick(
        case("Reshape", x, d.among([0, -1, 1, 2, x.size], d.int(0, 3), i64), allowzero=d.flag()),
        case("Flatten", x, axis=d.int(-x.ndim, x.ndim)),
        case("Squeeze", x, d.pick(None, i64([]), i64([axis])), open_axes=[]),
        case("Unsqueeze", x, i64([d.int(-x.ndim - 2, x.ndim + 1) for _ in range(2)])),
        case("Expand", x, d.among([0, 1, 1, *x.shape], d.int(0, 4), i64), open_axes=[]),
        case("Tile", x, i64(d.ints(0, 2, x.ndim))),
        case("Split", x, axis=axis, num_outputs=parts, outputs=parts),
        case("Split", x, i64([cut, 0, n - cut]), axis=axis, outputs=3),
        case("Concat", x, d.pick(x, x.take([], axis), f32([])), axis=axis),
        case("Shape", x, start=d.int(-5, 5), end=d.pick(None, d.int(-5, 5))),
        case("Trilu", x, i64(d.pick(0, 1, -1, 9, -9, LARGEST, -LARGEST)), upper=d.flag()),
        case("EyeLike", x, k=d.int(-6, 6)),
        case("CenterCropPad", x, i64([d.int(1, 7)]), axes=[axis]),
        case(d.word("Size Transpose"), d.ties(d.shape(d.int(0, 2)))),
        case("NonZero", d.among([0, -0.0, 1, np.nan], x.shape)),
    )


@family
def indexing(d):
    x = d.counting(d.shape(empty=False))
    axis = d.axis(x)
    n, reduction = x.shape[axis], d.word("add mul max min")
    elements = d.among(range(-n, n), [d.int(0, m) for m in x.shape], i64)
    depth, rows = d.int(1, x.ndim), d.int(0, 4)
    tuples = np.stack([d.among(range(-m, m), rows, i64) for m in x.shape[:depth]], -1)
    lengths = i64(d.ints(0, x.shape[0], x.shape[1 % x.ndim]))
    hot = d.among([0, 1, -1, 2.7, -3, 3, -4, -0.5], d.shape(), d.pick(f32, i64))
    return d.pick(
        case("Gather", x, d.among(range(-n, n), d.shape(d.int(0, 2)), i64), axis=axis),
        case("GatherElements", x, elements, axis=axis),
        case("GatherND", x, tuples),
        case("ScatterElements", x, elements, d.ties(elements.shape), axis=axis, reduction=reduction),
        case("ScatterElements", x, elements, d.ties(elements.shape), axis=axis),
        case("ScatterND", x, tuples, d.ties([rows, *x.shape[depth:]]), reduction=reduction),
        case("ReverseSequence", x, lengths),
        case("OneHot", hot, hot.dtype.type(3), f32([2, 5]), axis=d.axis(hot), opset=d.pick(9, 11)),
    )


@family
def ranges(d):
    dtype = d.pick(f32, f32, np.float64, np.int32, i64)
    unit = d.pick(0.1, 0.3, 0.7, 1 / 3, 0.01) if np.dtype(dtype).kind == "f" else 1
    start, step = d.int(-9, 9) * unit, d.pick(1, 1, 2, 3, -1, -2) * unit
    return case("Range", *(np.array(v, dtype) for v in (start, start + d.int(-3, 40) * unit, step)))


def window(d, kernel, overhang=0):
    auto_pad = d.word("NOTSET NOTSET NOTSET VALID SAME_UPPER SAME_LOWER")
    return dict(
        strides=[d.int(1, k if "SAME" in auto_pad else 4) for k in kernel],
        auto_pad=auto_pad,
        pads=[d.int(0, k - 1 + overhang) for k in kernel * 2] if auto_pad == "NOTSET" else None,
        dilations=d.ints(1, 2, len(kernel)) if d.flag() and "SAME" not in auto_pad else None,
    )


@family
def pooling(d):
    rank = d.int(1, 2)
    x, kernel = d.ties([d.pick(0, 1, 1, 1, 2), 2, *d.ints(2, 7, rank)]), d.ints(1, 5, rank)
    how = window(d, kernel) | dict(kernel_shape=kernel, ceil_mode=d.flag(), opset=22)
    if any(n < 2 * k - 1 for n, k in zip(x.shape[2:], kernel)):  # such a free size is compiled by itself
        how["open_axes"] = [0]
    return d.pick(
        case("MaxPool", x, **how),
        case("MaxPool", x, outputs=2, storage_order=d.flag(), **how),
        case("AveragePool", x, count_include_pad=d.flag(), **how),
        case("AveragePool", x, count_include_pad=d.flag(), **how | dict(opset=11, dilations=None)),
        case("LpPool", x, p=d.int(1, 3), **how),
    )


@family
def convolution(d):
    rank, group = d.int(1, 2), d.int(1, 2)
    x, kernel = d.ties([d.pick(0, 1, 1, 1, 2), 2, *d.ints(1, 6, rank)]), d.ints(1, 4, rank)
    how = window(d, kernel, overhang=2) | dict(group=group, open_axes=d.pick([], [0, 2]))
    w, extra = d.ties([2, 2 // group, *kernel]), [d.int(0, s - 1) for s in how["strides"]]
    lengths = [n * s + d.int(-2, 2) for n, s in zip(x.shape[2:], how["strides"])]
    return d.pick(
        case("Conv", x, w, d.ties([2]), **how),
        case("ConvTranspose", x, w, d.ties([2]), output_padding=d.pick(None, extra), **how),
        case("ConvTranspose", x, w, output_shape=lengths, output_padding=d.pick(None, extra), **how),
    )


@family
def layers(d):
    m, k, n = d.shape(3)
    x = d.pick(d.noise, lambda *shape: np.full(shape, 3, f32))(d.int(1, 2), 4, *d.shape(2, empty=False))
    fixed, channels, axis = dict(open_axes=[0]), d.noise(4), d.axis(x)
    scales = dict(alpha=d.pick(1.0, 0.0, -2.0), beta=d.pick(1.0, 0.0, 0.5))
    c = d.pick(None, d.noise(), d.noise(n), d.noise(m, 1), np.full((m, n), np.nan, f32))
    return d.pick(
        case("Gemm", d.noise(m, k), d.noise(n, k), c, transB=1, **scales),
        case("MatMul", d.noise(*d.pick([k], [m, k], [2, m, k])), d.noise(*d.pick([k], [k, n], [1, k, n]))),
        case("BatchNormalization", x, *d.noise(3, 4), d.among([0, 1], 4), opset=d.pick(7, 9, 15), **fixed),
        case("BatchNormalization", x, *abs(d.noise(4, *x.shape[1:])), opset=7, spatial=0, **fixed),
        case("InstanceNormalization", x, channels, channels, **fixed),
        case("GroupNormalization", x, channels, channels, num_groups=2, **fixed),
        case("GroupNormalization", x, channels[:2], channels[:2], num_groups=2, opset=18, **fixed),
        case("LayerNormalization", x, d.noise(*x.shape[axis:]), axis=axis, outputs=3, **fixed),
        case("RMSNormalization", x, d.noise(*x.shape[axis:]), axis=axis, opset=23, **fixed),
        case("MeanVarianceNormalization", d.noise(2, 4, 3, 3), opset=d.pick(9, 13), **fixed),
        case("LRN", x, size=d.pick(1, 3, 9), alpha=0.5, **fixed),
        case(d.word("GlobalAveragePool GlobalMaxPool GlobalLpPool"), x),
    )


@family
def quantization(d):
    dtype = d.pick(np.uint8, np.int8, np.int16, np.uint16)
    x, shape = d.among([*FLOATS, 0.25, 0.35, np.inf, -np.inf], [3, 8]), d.pick([], [3])
    scale, zero = d.among([1, 0.5, 0.1, -1, 0, 1e-20], shape), d.extremes(shape, dtype)
    a, b, byte = (
        d.extremes([3, 4], np.uint8),
        d.among(range(9), [4, 2], np.uint8),
        np.uint8(d.pick(0, 3, 128)),
    )
    factors = [f32(d.pick(0.5, 1, 0.1, 2)) for _ in range(3)]
    return d.pick(
        case("QuantizeLinear", x, scale, d.pick(zero, None), axis=0),
        case("QuantizeLinear", x, d.among([1, 0.5], [3, 3]), axis=1, block_size=3),
        case("DequantizeLinear", d.extremes([3, 8], dtype), scale, d.pick(zero, None), axis=-2),
        case("DequantizeLinear", d.extremes([3, 8], np.int32), scale, axis=0),
        case("DynamicQuantizeLinear", d.pick(d.ties(d.shape()), abs(d.noise(5)), d.noise(9)), outputs=3),
        case("ConvInteger", a[None], b[None, :3], byte, byte, pads=[d.int(0, 2), 1], open_axes=[2]),
        case("MatMulInteger", a, b, byte, d.pick(byte, b[0])),
        case("QLinearMatMul", a, factors[0], byte, b, factors[1], byte, factors[2], byte),
    )


@family
def recurrent(d):
    name = d.word("RNN GRU LSTM")
    gates, functions, states = {"RNN": (1, 1, 1), "GRU": (3, 2, 1), "LSTM": (4, 3, 2)}[name]
    direction, steps = d.word("forward reverse bidirectional"), d.pick(1, 2, 6)
    ways = 1 + (direction == "bidirectional")
    names = "Relu Tanh Sigmoid Affine LeakyRelu ThresholdedRelu ScaledTanh HardSigmoid Elu Softsign Softplus"
    chosen = d.pick(None, [d.word(names) for _ in range(functions * ways)])
    numbers = chosen and [d.pick(0.3, 0.7)] * functions * ways
    weights = [d.noise(ways, gates * 2, 3) / 2, d.noise(ways, gates * 2, 2) / 4]
    optional = [d.noise(ways, gates * 4), np.int32(d.ints(0, steps, 2)), *d.noise(states, ways, 2, 2)]
    optional += [d.noise(ways, 6) / 4] * (name == "LSTM")
    flags = {"GRU": dict(linear_before_reset=d.flag()), "LSTM": dict(input_forget=d.flag())}.get(name, {})
    return case(
        name,
        d.noise(steps, 2, 3),
        *weights,
        *(d.pick(None, operand) for operand in optional),
        hidden_size=2,
        direction=direction,
        activations=chosen,
        activation_alpha=numbers,
        activation_beta=numbers,
        clip=d.pick(None, 0.4),
        outputs=1 + states,
        open_axes=d.pick([], [0]),
        **flags,
    )


@family
def resizing(d):
    mode, axes = d.word("nearest linear cubic"), d.pick([2, 3], [3, 2], [3], [1, 2])
    x, antialias = d.noise(d.pick(0, 1, 1, 2), *d.ints(1, 9, 3)), d.flag() * (mode != "nearest")
    coordinates = d.word("asymmetric half_pixel pytorch_half_pixel half_pixel_symmetric align_corners")
    scales = d.among(
        [0.1, 0.3, 0.5, 0.7, 1, 2, 3, *[1.05, 1.5] * (not antialias and 1 not in axes)], len(axes)
    )
    policy = "stretch" if antialias else d.word("stretch not_larger not_smaller")
    how = dict(mode=mode, axes=axes, coordinate_transformation_mode=coordinates, antialias=antialias)
    how |= dict(exclude_outside=d.flag() * (mode == "cubic" or antialias))
    return d.pick(
        case("Resize", x, None, scales, **how),
        case("Resize", x, None, None, i64(d.ints(1, 9, len(axes))), keep_aspect_ratio_policy=policy, **how),
        case(
            "Upsample", x, f32([1, 1, *d.among([1, 1.1, 1.5, 3], 2)]), mode=d.word("nearest linear"), opset=9
        ),
    )


@family
def grids(d):
    rank = d.pick(2, 2, 3)
    x = d.noise(1, 2, *d.ints(1, 6, rank))
    places = [0, 1, -1, 0.5, -0.5, 0.2, 0.6, -0.6, 1 / 3, -1 / 3, 2 / 3, 1.2, -1.5, 3, -7.3]
    return d.pick(
        *[
            case(
                "GridSample",
                x,
                d.among(places, [1, *[3] * rank, rank]),
                mode=d.word("nearest linear cubic"),
                padding_mode=d.word("zeros border reflection"),
                align_corners=d.flag(),
            )
        ]
        * 4,
        case(
            "AffineGrid",
            d.noise(1, rank, rank + 1),
            i64([1, 2, *d.ints(2, 5, rank)]),
            align_corners=d.flag(),
            open_axes=[],
        ),
    )


@family
def regions(d):
    count = d.int(0, 4)
    return case(
        "RoiAlign",
        d.noise(2, 2, *d.ints(1, 7, 2)),
        d.among([0, 0, 1, 2, 3, 6, 7, 10, 20, 30, -1, -3, 0.5, 2.1], [count, 4]),
        i64(d.ints(0, 1, count)),
        mode=d.word("avg max"),
        output_height=d.int(1, 3),
        output_width=d.pick(1, 7),
        sampling_ratio=d.int(0, 3),
        spatial_scale=d.pick(1.0, 0.1, 0.7, 0.25),
        coordinate_transformation_mode=d.word("half_pixel output_half_pixel"),
    )


@family
def suppression(d):
    count = d.int(0, 9)
    limits = [
        i64([d.pick(0, -1, 2, 9, LARGEST)]),
        f32([d.pick(0, 0.25, 1 / 3, 0.5, 1)]),
        f32([d.pick(0, 1, -np.inf)]),
    ]
    return case(
        "NonMaxSuppression",
        d.among([0, 1, 2, 3, -1], [2, count, 4]),
        d.among([0, 1, 1, 2, -1, -np.inf], [2, 2, count]),
        *limits[: d.pick(0, 1, 2, 3, 3, 3)],
        center_point_box=d.flag(),
    )


@family
def blocks(d):
    kernel, image = d.ints(1, 3, 2), d.ints(5, 7, 2)
    how = dict(strides=d.ints(1, 3, 2), pads=d.ints(0, 2, 4), dilations=d.ints(1, 2, 2))
    axes = zip(image, kernel, *how.values(), how["pads"][2:])
    counts = [
        (n + before + after - (k - 1) * dilation - 1) // s + 1 for n, k, s, before, dilation, after in axes
    ]
    taps, x = kernel[0] * kernel[1], d.ties([1, 4, 2, 4])
    offsets = d.among([0, 0.5, -1, 1, -2.5, 9], [1, 2 * taps, *counts])
    places = i64(d.rng.permutation(128)[:32]).reshape(x.shape)
    unpool = dict(kernel_shape=[2, 2], strides=[2, 2])
    return d.pick(
        case("Col2Im", d.ties([1, 2 * taps, counts[0] * counts[1]]), i64(image), i64(kernel), **how),
        case("DeformConv", d.ties([1, 2, *image]), d.ties([2, 2, *kernel]), offsets, open_axes=[0], **how),
        case("MaxUnpool", x, places, d.pick(None, i64([1, 4, 5, 9])), **unpool),
        case("DepthToSpace", x, blocksize=d.int(1, 2), mode=d.word("DCR CRD")),
        case("SpaceToDepth", x, blocksize=d.int(1, 2)),
    )
