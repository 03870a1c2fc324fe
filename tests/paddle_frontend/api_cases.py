"""Small programs written with Paddle's Python API: name -> (function, feeds...).

Each is saved in both file formats, so a row tests whichever ops Paddle spells it with.
"""

from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.vision import ops as vision

from tests.paddle_frontend.oracle import Feed, feed, given

X, Y = feed(-2, 3, -4), feed(-2, 3, -4, high=3)
ROW = feed(4, low=0.5)
UNIT, POSITIVE = feed(-2, 5, low=-0.9, high=0.9), feed(-2, 5, low=1.1, high=4)
INTS, DIVISORS = feed(-3, 4, dtype="int32", low=-50, high=50), given([3, -4, 7, -1], "int32")
BOOLS, OTHER_BOOLS = feed(-3, 4, dtype="bool"), feed(4, dtype="bool")
SPECIAL = given([0.5, 1.5, -2.5, 0, np.inf, -np.inf, np.nan], "float32")
IMAGE, IMAGE_LAST = feed(-2, 4, -6, -7), feed(-2, -6, -7, 4)
EVEN, LINE, VOLUME = feed(-2, 8, 4, 6), feed(-2, 4, -9), feed(-2, 4, -3, -4, -5)
SEQUENCE = feed(-3, -5, 4)


def each(module, names, *feeds):
    return {name: (lambda *xs, name=name: getattr(module, name)(*xs), *feeds) for name in names.split()}


def evaluated(make):
    """A layer in eval mode, made inside the program, with no parameter left at 0 or 1."""

    def function(*inputs):
        nn.initializer.set_global_initializer(*[nn.initializer.Uniform(-0.7, 0.7)] * 2)
        try:
            layer = make()
        finally:
            nn.initializer.set_global_initializer(None)
        layer.eval()
        return layer(*inputs)

    return function


def assigned(index, value):
    return lambda x, *more: paddle.static.setitem(x * 1, index, more[0] if more else value)


def reductions(reduce, x):
    return reduce(x), reduce(x, 1), reduce(x, [0, -1], keepdim=True)


ELEMENTWISE = {
    "rrelu": (lambda x: F.rrelu(x, training=False), X),
    "heaviside": (paddle.heaviside, given([0, -1, 2, 0], "float32"), ROW),
    "shifts": (
        lambda x, n: [
            paddle.bitwise_left_shift(x, n),
            *(paddle.bitwise_right_shift(x, n, signed) for signed in (True, False)),
        ],
        INTS,
        given([0, 3, 31, 40], "int32"),
    ),
    **each(paddle, "abs atan ceil cos cosh erf exp expm1 floor neg round sign sin sinh square tanh", X),
    **each(paddle, "asinh trunc stanh", X),
    **each(paddle, "acos asin atanh tan log1p", UNIT),
    **each(paddle, "acosh log log2 log10 reciprocal rsqrt sqrt", POSITIVE),
    **each(paddle, "isfinite isinf isnan", SPECIAL),
    **each(F, "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish", X),
    **each(F, "relu selu sigmoid silu softplus softshrink softsign swish tanhshrink thresholded_relu", X),
    **each(paddle, "add subtract multiply divide maximum minimum fmax fmin mod", X, ROW),
    **each(paddle, "equal not_equal less_than less_equal greater_than greater_equal", INTS, DIVISORS),
    **each(paddle, "floor_divide remainder bitwise_and bitwise_or bitwise_xor", INTS, DIVISORS),
    **each(paddle, "logical_and logical_or logical_xor", BOOLS, OTHER_BOOLS),
    **each(paddle, "logical_not bitwise_not", BOOLS),
    "logical ops on floats": (
        lambda x, y: paddle.logical_and(x, y),
        given([0, 2, 3.0], "float32"),
        given([1, 0, 4.0], "float32"),
    ),
    "relu6": (lambda x: F.relu6(x * 5), X),
    "atan2": (paddle.atan2, X, Y),
    "logit": (lambda x: paddle.logit(x, 0.1), UNIT),
    "pow of a tensor": (paddle.pow, POSITIVE, UNIT),
    "pow of a number": (lambda x: [x**2, x**0.5, x**-1.5], POSITIVE),
    "gelu by tanh": (lambda x: F.gelu(x, approximate=True), X),
    "softplus past its threshold": (lambda x: F.softplus(x, 2, 1), X),
    "round to decimals": (lambda x: paddle.round(x, 1), X),
    "scale": (lambda x: [paddle.scale(x, 2.5, 1.5), paddle.scale(x, 2.5, 1.5, bias_after_scale=False)], X),
    "scale of integers": (lambda x: paddle.scale(x, 2.7, 1.5), INTS),
    "scale by a tensor": (paddle.scale, X, given([1.5], "float32")),
    "clip": (lambda x: [paddle.clip(x, -1, 0.5), paddle.clip(x, min=0.0), paddle.clip(x, max=0.0)], X),
    "clip of integers": (lambda x: [paddle.clip(x, -3, 9), paddle.clip(x, min=0)], INTS),
    "clip by tensors": (paddle.clip, X, given([-1.0], "float32"), given([0.5], "float32")),
    "cast": (lambda x: [x.astype(t) for t in ("int32", "int64", "bool", "float64", "float16")], X),
    "where": (lambda x, y: paddle.where(x > y, x, y), X, Y),
    "where with a broadcast": (lambda x, y: paddle.where(y > 1, x, y), X, ROW),
    "masked_fill": (lambda x: paddle.masked_fill(x, x > 0, -np.inf), X),
    "isclose": (lambda x, y: paddle.isclose(x, y, rtol=0.5, atol=0.25), X, Y),
    "lerp": (lambda x, y: paddle.lerp(x, y, 0.25), X, Y),
    "where on dynamic shapes": (lambda x, y: paddle.where(x > 0, x, y), X, feed(-2, 1, -4)),
    "add_n": (lambda x, y: paddle.add_n([x, y, x]), X, Y),
    "prelu": (F.prelu, IMAGE, ROW),
    "prelu with one slope": (F.prelu, IMAGE, feed(1)),
    "prelu NHWC": (lambda x, slopes: F.prelu(x, slopes, "NHWC"), IMAGE_LAST, ROW),
    "dropout": (lambda x: F.dropout(x, 0.25, training=False), X),
    "dropout that downscales": (lambda x: F.dropout(x, 0.25, training=False, mode="downscale_in_infer"), X),
}

REDUCING = {
    **each(paddle, "dist kron", X, ROW),
    "maxout": (lambda x: [F.maxout(x, 2), F.maxout(x, 3, 3)], EVEN),
    "kthvalue": (lambda x: [paddle.kthvalue(x, 2), paddle.kthvalue(x, 3, 1, True)], X),
    "running extremes": (
        lambda x: [paddle.cummax(x, 1), paddle.cummin(x, 0, "int32")],
        feed(-4, 7, dtype="int64", high=3),
    ),
    "bincount": (lambda x, w: [paddle.bincount(x), paddle.bincount(x, w, 9)], given([1, 5, 1, 0]), ROW),
    "unique_consecutive": (
        lambda x: [paddle.unique_consecutive(x, True, True, axis) for axis in (None, 0)],
        feed(-12, 2, dtype="int64", low=0, high=2),
    ),
    **{
        name: (partial(reductions, getattr(paddle, name)), X)
        for name in "sum mean max min amax amin prod logsumexp var std".split()
    },
    "all and any": (lambda x: [x.all(), x.all(1), x.any(0, keepdim=True)], BOOLS),
    "sum widens integers": (lambda x, b: [x.sum(1), b.sum(), x.sum(0, dtype="float32")], INTS, BOOLS),
    "argmax": (lambda x: [x.argmax(), x.argmax(1), x.argmax(-1, keepdim=True, dtype="int32")], X),
    "argmin": (lambda x: [x.argmin(keepdim=True), x.argmin(0)], X),
    "biased var": (lambda x: paddle.var(x, 1, unbiased=False), X),
    "cumsum": (lambda x: [x.cumsum(), x.cumsum(1), x.cumsum(-1)], X),
    "sort": (lambda x: [paddle.sort(x, 1), paddle.argsort(x, descending=True)], X),
    "topk": (lambda x: [paddle.topk(x, 2), paddle.topk(x, 2, axis=1, largest=False)], X),
    "topk with k from data": (paddle.topk, X, given([3], "int32")),
    "softmax": (lambda x: [F.softmax(x), F.softmax(x, 1), F.log_softmax(x, 0)], X),
    "norms": (lambda x: [paddle.linalg.vector_norm(x, p, 1) for p in (0, 1, 2, 3, np.inf, -np.inf)], X),
    "normalize": (F.normalize, X),
    "matmul": (lambda x, y: [paddle.matmul(x, y, False, True), paddle.matmul(x, y, True)], X, Y),
    "matmul of vectors": (lambda x, v: [x @ v, v @ v, v @ x.transpose([0, 2, 1])], X, ROW),
    "bmm": (lambda x, y: paddle.bmm(x, y), X, feed(-2, -4, 5)),
    "dot": (lambda x, y: paddle.dot(x, y), UNIT, POSITIVE),
    "addmm": (lambda c, a, b: paddle.addmm(c, a, b, 0.5, 2.0), feed(2, 3), feed(2, 5), feed(5, 3)),
    "linear": (evaluated(lambda: nn.Linear(4, 6)), SEQUENCE),
    "equal_all": (
        lambda x, y: [x.equal_all(x), x.equal_all(y), x.equal_all(x[:1])],
        INTS,
        feed(3, 4, dtype="int32"),
    ),
    "unique": (lambda x: paddle.unique(x, True, True, True), feed(-3, 4, dtype="int64", high=4)),
    "inverse": (paddle.inverse, feed(-2, 4, 4)),
    "triangular_solve": (
        lambda a, b: [paddle.linalg.triangular_solve(a, b, flag, flag, not flag) for flag in (False, True)],
        *(feed(-2, 4, 4, low=1), feed(4, 3)),
    ),
    "cholesky": (
        lambda a: [paddle.linalg.cholesky(a @ a.transpose([0, 2, 1]), upper) for upper in (False, True)],
        feed(-2, 3, 7),
    ),
    "einsum": (lambda x, y: paddle.einsum("bik,bjk->bij", x, y), X, Y),
}

SHAPING = {
    "reshape": (lambda x: [x.reshape([0, -1]), x.reshape([-1]), x.reshape([0, 1, 3, -1])], X),
    "reshape by its shape": (lambda x: x.reshape([paddle.shape(x)[2], paddle.shape(x)[0] * 3]), X),
    "reshape by data": (paddle.reshape, X, given([6, 4], "int32")),
    "shape arithmetic": (lambda x: [paddle.shape(x) * 2 + 1, paddle.shape(x) // 2, paddle.numel(x)], X),
    "flatten": (lambda x: [x.flatten(), x.flatten(1, 2), x.flatten(-2)], IMAGE),
    "squeeze": (lambda x: [x.squeeze(1), x.squeeze([1, 2]), x.squeeze(-1)], feed(-2, 1, 3, 1)),
    "squeeze of a dynamic axis": (lambda x: x.squeeze(0), feed(-1, 3, 1)),
    "squeeze without axes": (paddle.squeeze, feed(-2, 1, 3, 1)),
    "unsqueeze": (lambda x: [x.unsqueeze([2, 0]), x.unsqueeze(-1), x.unsqueeze([-1, -1])], X),
    "transpose": (lambda x: x.transpose([2, 0, 1]), X),
    "concat": (lambda x, y: [paddle.concat([x, y]), paddle.concat([x, y, x], -1)], X, Y),
    "stack": (lambda x, y: [paddle.stack([x, y]), paddle.stack([x, y], -1)], X, Y),
    "split": (lambda x: [paddle.split(x, 2, -1), paddle.split(x, [1, -1], 1)], X),
    "unstack": (lambda x: [paddle.unstack(x, 1), paddle.unbind(x, 1)], X),
    "expand": (lambda x: [x.expand([2, -1, 5, -1]), paddle.broadcast_to(x, [3, 3, 2, 4])], feed(-3, 1, 4)),
    "expand_as": (paddle.expand_as, ROW, feed(2, 3, 4)),
    "broadcast_tensors": (lambda x, y: paddle.broadcast_tensors([x, y]), feed(3, 1), ROW),
    "tile": (lambda x: [x.tile([2]), x.tile([2, 1, 2, 1]), x.tile([paddle.shape(x)[0], 1, 1])], X),
    "repeat_interleave": (lambda x: paddle.repeat_interleave(x, 2, 1), X),
    "repeat_interleave by data": (lambda x, n: paddle.repeat_interleave(x, n, 1), X, given([2, 0, 3])),
    "flip": (lambda x: x.flip([0, -1]), X),
    "roll": (lambda x: [x.roll([1, -5], [0, 2]), x.roll(2)], X),
    "meshgrid": (paddle.meshgrid, feed(-3), feed(-5)),
    "tril and triu": (lambda x: [x.tril(), x.triu(1), x.tril(-1)], X),
    "pad": (lambda x: F.pad(x, [0, 1, 2, 0, 1, 1], value=1.5), X),
    **{
        f"pad {mode}": (lambda x, mode=mode: F.pad(x, [1, 2, 3, 0], mode, 0.5 * (mode == "constant")), IMAGE)
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "pad NHWC": (lambda x: F.pad(x, [1, 2, 3, 0], "reflect", data_format="NHWC"), IMAGE_LAST),
    "pixel_shuffle": (lambda x: [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)], EVEN),
    "pixel_shuffle NHWC": (
        lambda x: [F.pixel_shuffle(x, 2, "NHWC"), F.pixel_unshuffle(x, 2, "NHWC")],
        feed(-2, 4, 6, 8),
    ),
    "channel_shuffle": (lambda x: [F.channel_shuffle(x, 2), F.channel_shuffle(x, 2, "NHWC")], EVEN),
    "unfold": (lambda x: F.unfold(x, [2, 3], [2, 1], [1, 0, 2, 1], [1, 2]), IMAGE),
    "fold": (lambda x: F.fold(x, [4, 5], 2, paddings=1, dilations=[1, 2]), feed(2, 8, 25)),
    "diag": (
        lambda v, m: [paddle.diag(v, 1, 2), paddle.diag(v, -2), paddle.diag(m, 1), paddle.diag(m, -1)],
        ROW,
        UNIT,
    ),
    "temporal_shift": (lambda x: F.temporal_shift(x, 2), feed(-4, 8, 2, 3)),
    "is_empty": (lambda x: [paddle.is_empty(x), paddle.is_empty(x[5:])], X),
    "sequence_mask": (
        lambda n: [F.sequence_mask(n, 6), F.sequence_mask(n, dtype="float32")],
        given([1, 4, 0]),
    ),
    "full": (lambda x: [paddle.full(paddle.shape(x), 2.5), x + paddle.full([4], -np.inf)], X),
    "full of a size": (lambda x: paddle.full([2], paddle.shape(x)[0], "float32"), X),
    "full_like": (lambda x: [paddle.zeros_like(x), paddle.full_like(x, 7, "int64")], X),
    "constant": (lambda x: x + paddle.assign(np.arange(4, dtype="float32")), X),
    "arange": (lambda x: [paddle.arange(paddle.shape(x)[2]), paddle.arange(9, paddle.shape(x)[0], -2)], X),
    "arange of floats": (lambda x: paddle.arange(0.5, paddle.shape(x)[2], 0.5, "float32"), X),
    "arange to data": (paddle.arange, given([5], "int64")),
    "linspace": (lambda x: paddle.linspace(-1, 1, paddle.shape(x)[2].astype("int32")), X),
    "eye": (lambda x: x @ paddle.eye(4, 3), X),
}

EDGES = given([[0, 1, 1, 1, 2.5], [-3, 0, 0, 4, 9]], "float32")
SOUGHT = given([[1, 0, -1, 3, np.inf, np.nan], [0, 9, 9.5, -4, -np.inf, 2]], "float32")

INDEXING = {
    "diag_embed": (lambda x: [paddle.diag_embed(x, -1), paddle.diag_embed(x, 2, 2, 0)], X),
    "crop": (lambda x: paddle.crop(x, [-1, 2, 3], [1, 1, 0]), X),
    "slice": (lambda x: [x[1:], x[:, -2:, :100], x[0, 1], x[..., -1], x[0, 1, 2], x[:, None, 1]], X),
    "slice by a size": (lambda x: x[:, :, : paddle.shape(x)[0]], X),
    "slice by data": (lambda x, i: [x[i], x[:, :, i:]], X, given(1, "int64")),
    "strided_slice": (lambda x: [x[:, ::2], x[..., ::-1], x[:, 2:0:-1, 1::2], x[0, :, -1::-2]], X),
    "gather": (lambda x, i: [paddle.gather(x, i), paddle.gather(x, i, 2)], X, given([1, 0, 1], "int32")),
    "gather by a column": (paddle.gather, X, given([[1], [0]], "int64")),
    "gather_nd": (paddle.gather_nd, X, given([[1, 2], [0, 0], [1, 1]], "int64")),
    "index_select": (lambda x, i: paddle.index_select(x, i, 1), X, given([2, 0], "int64")),
    "index_sample": (paddle.index_sample, UNIT, given([[4, 0, 1], [2, 2, 3]], "int64")),
    "index by a tensor": (lambda x, i: [x[i], x[:, i], x[i, i]], X, given([1, 0, 1], "int64")),
    "index by a mask": (lambda x: x[x > 0], X),
    "take_along_axis": (lambda x, i: paddle.take_along_axis(x, i, 1), feed(2, 5), given([[4, 0], [2, 2]])),
    "put_along_axis": (
        lambda x, i, v: [paddle.put_along_axis(x, i, v, 1, how) for how in ("assign", "add", "mul")],
        *(feed(2, 5), given([[4, 0], [2, 1]]), feed(2, 2)),
    ),
    "scatter": (paddle.scatter, X, given([1], "int64"), feed(1, 3, 4)),
    "scatter that adds": (lambda *a: paddle.scatter(*a, False), X, given([1, 1], "int64"), Y),
    "scatter_nd_add": (paddle.scatter_nd_add, X, given([[1, 2], [0, 0], [1, 2]]), feed(3, 4)),
    "index_put": (lambda x, i, v: paddle.index_put(x, (i, i), v), X, given([1, 0]), ROW),
    "index_put by a mask": (lambda x, v: paddle.index_put(x, (x > 0,), v), X, feed(1)),
    "set_value": (assigned(np.s_[:, 1:, ::2], 7.0), X),
    "set_value of an index": (assigned(np.s_[0, :, -1], np.array([1, 2, 3], "float32")), X),
    "set_value from a tensor": (assigned(np.s_[:, 1], None), X, ROW),
    "set_value backwards": (assigned(np.s_[:, :, ::-1], None), X, ROW),
    "set_value at a position from data": (
        lambda x, i, v: paddle.static.setitem(x * 1, np.s_[:, i, :], v),
        *(X, given(2, "int64"), feed(-2, -4)),
    ),
    "embedding": (lambda i, w: F.embedding(i, w, padding_idx=1), given([[0, 1], [2, 1]]), feed(3, 4)),
    "one_hot": (lambda i: F.one_hot(i, 4), given([[0, 1], [3, 1]])),
    "nonzero": (lambda x: paddle.nonzero(x > 0), X),
    "masked_select": (lambda x: paddle.masked_select(x, x > 0), X),
    "diagonal": (lambda x: [paddle.diagonal(x, k, 2, 0) for k in (-1, 0, 1, 5)], feed(-3, 2, -4)),
    "trace": (lambda x: paddle.trace(x, 1, 1, 2), X),
    "index_add": (lambda x, i, v: paddle.index_add(x, i, 1, v), X, given([2, 0, 2]), Y),
    "searchsorted": (
        lambda s, x: [paddle.searchsorted(s, x), paddle.searchsorted(s, x, True, True)],
        EDGES,
        SOUGHT,
    ),
    "searchsorted in one open row": (
        lambda s, x: [paddle.searchsorted(s, x, right=right) for right in (False, True)],
        Feed(EDGES.array[1], [-1]),
        SOUGHT,
    ),
    "gather_tree": (
        F.gather_tree,
        feed(-5, 2, 3, dtype="int64", low=0, high=99),
        feed(-5, 2, 3, dtype="int64", low=0, high=3),
    ),
    "unique rows and columns": (
        lambda x: [paddle.unique(x, True, True, True, axis) for axis in (0, -1)],
        feed(-9, -3, dtype="int64", low=0, high=2),
    ),
}


def interpolations():
    for mode, source in dict(
        nearest=IMAGE, bilinear=IMAGE, bicubic=IMAGE, linear=LINE, trilinear=VOLUME
    ).items():
        rank = source.array.ndim - 2
        options = [{}] if mode == "nearest" else [{}, dict(align_corners=True), dict(align_mode=1)]
        targets = [dict(size=[9, 4, 5][:rank]), dict(scale_factor=2), dict(scale_factor=[1.7, 0.7, 2][:rank])]
        layout = dict(mode=mode, data_format=["NCW", "NCHW", "NCDHW"][rank - 1])
        calls = [target | option | layout for target in targets for option in options]
        yield f"{mode} resize", (lambda x, calls=calls: [F.interpolate(x, **call) for call in calls], source)


def grid_samples(x, grid):
    return [
        F.grid_sample(x, grid, mode, padding, corners)
        for mode in ("bilinear", "nearest")
        for padding in ("zeros", "border", "reflection")
        for corners in (False, True)
    ]


NETWORK = {
    "mv": (paddle.mv, feed(-3, 4), ROW),
    "bilinear": (F.bilinear, feed(-3, 4), feed(-3, 2), feed(5, 4, 2), feed(1, 5)),
    "cross": (lambda x, y: [paddle.cross(x, y), paddle.cross(x, y, -2)], X, Y),
    "solve": (
        lambda a, b: [paddle.linalg.solve(a, b), paddle.linalg.solve(a, b[:, :, 0])],
        feed(2, 3, 3),
        feed(2, 3, 4),
    ),
    "conv1d": (evaluated(lambda: nn.Conv1D(4, 6, 3, 2, 1)), LINE),
    "conv2d": (evaluated(lambda: nn.Conv2D(4, 6, 3, (2, 1), (1, 0, 2, 1), (1, 2), 2)), IMAGE),
    "conv2d SAME": (evaluated(lambda: nn.Conv2D(4, 6, (3, 4), 2, "SAME")), IMAGE),
    "conv2d NHWC": (evaluated(lambda: nn.Conv2D(4, 6, 3, data_format="NHWC")), IMAGE_LAST),
    "conv2d with channels that only the filter fixes": (
        F.conv2d,
        *(Feed(IMAGE.array, [-1] * 4), feed(6, 4, 1, 1)),
    ),
    "depthwise conv2d": (evaluated(lambda: nn.Conv2D(4, 8, 3, groups=4)), IMAGE),
    "conv3d": (evaluated(lambda: nn.Conv3D(4, 6, 2, (1, 2, 1), 1)), VOLUME),
    "conv1d_transpose": (evaluated(lambda: nn.Conv1DTranspose(4, 6, 4, 2, 1)), LINE),
    "conv2d_transpose": (evaluated(lambda: nn.Conv2DTranspose(4, 6, 3, 2, 1, 1, groups=2)), IMAGE),
    "conv2d_transpose SAME": (evaluated(lambda: nn.Conv2DTranspose(4, 6, 3, 2, "SAME")), IMAGE),
    "conv2d_transpose to a size": (
        lambda x, w: F.conv2d_transpose(x, w, stride=2, output_size=[14, 15]),
        *(IMAGE, feed(4, 2, 3, 3)),
    ),
    "depthwise conv2d_transpose": (evaluated(lambda: nn.Conv2DTranspose(4, 4, 4, 2, 1, groups=4)), IMAGE),
    "conv3d_transpose": (evaluated(lambda: nn.Conv3DTranspose(4, 2, 2, 2)), VOLUME),
    "max pool": (lambda x: [F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, 2, ceil_mode=True)], IMAGE),
    "average pool": (
        lambda x: [F.avg_pool2d(x, 3, 2, 1, c, e) for c in (False, True) for e in (False, True)],
        IMAGE,
    ),
    "pool SAME": (lambda x: [F.avg_pool2d(x, 3, 2, "SAME"), F.max_pool2d(x, 3, 2, "SAME")], IMAGE),
    "pool NHWC": (lambda x: F.max_pool2d(x, 2, data_format="NHWC"), IMAGE_LAST),
    "pool1d and pool3d": (lambda x, v: [F.max_pool1d(x, 2), F.avg_pool3d(v, 2, 1, 1)], LINE, VOLUME),
    "max pool and unpool": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2), EVEN),
    "adaptive average pool": (lambda x: [F.adaptive_avg_pool2d(x, n) for n in (1, 3, (4, 9))], IMAGE),
    "adaptive pool of fixed sizes": (lambda x: [F.adaptive_avg_pool2d(x, n) for n in (2, 3, (4, 6))], EVEN),
    "adaptive max pool": (lambda x: [F.adaptive_max_pool2d(x, n) for n in (1, 3, (4, 2))], IMAGE),
    "batch_norm": (lambda x, m, v: F.batch_norm(x, m, v, m * 2, v - 1), IMAGE, feed(4), ROW),
    "batch_norm NHWC": (lambda x, v: F.batch_norm(x, v, v, v, v, data_format="NHWC"), IMAGE_LAST, ROW),
    "batch_norm of rows": (evaluated(lambda: nn.BatchNorm1D(5)), UNIT),
    "layer_norm": (evaluated(lambda: nn.LayerNorm([4, 6])), EVEN),
    "layer_norm without weights": (lambda x: F.layer_norm(x, [4]), SEQUENCE),
    "group_norm": (evaluated(lambda: nn.GroupNorm(2, 4)), IMAGE),
    "group_norm NHWC": (evaluated(lambda: nn.GroupNorm(2, 4, data_format="NHWC")), IMAGE_LAST),
    "instance_norm": (evaluated(lambda: nn.InstanceNorm2D(4)), IMAGE),
    "local_response_norm": (lambda x: F.local_response_norm(x, 3), EVEN),
    **dict(interpolations()),
    "resize NHWC": (lambda x: F.interpolate(x, [9, 4], mode="bilinear", data_format="NHWC"), IMAGE_LAST),
    "resize to a shape": (
        lambda x, y: F.interpolate(x, paddle.shape(y)[2:], mode="bilinear"),
        IMAGE,
        feed(1, 1, -9, -5),
    ),
    "resize to sizes": (lambda x: F.interpolate(x, [paddle.shape(x)[3] * 2, 5]), IMAGE),
    "grid_sample": (grid_samples, IMAGE, feed(-2, -3, -5, 2)),
    "grid_sample of a volume": (grid_samples, VOLUME, feed(2, 2, 3, 4, 3)),
    "affine_grid": (lambda t: [F.affine_grid(t, [2, 1, 3, 4], c) for c in (False, True)], feed(2, 2, 3)),
    "lstm": (evaluated(lambda: nn.LSTM(4, 3, 2, "bidirect")), SEQUENCE),
    "gru": (evaluated(lambda: nn.GRU(4, 3, 2, time_major=True)), SEQUENCE),
    "simple rnn": (evaluated(lambda: nn.SimpleRNN(4, 3, activation="relu")), SEQUENCE),
    "lstm with lengths": (
        lambda x, n: evaluated(lambda: nn.LSTM(4, 3, 1, "bidirect"))(x, None, n),
        *(feed(3, -5, 4), given([5, 2, 3], "int32")),
    ),
    "swiglu": (lambda x, y: [F.swiglu(x), F.swiglu(x, y)], feed(-2, 6), feed(-2, 6, high=3)),
    "frobenius_norm": (
        lambda x: [paddle.linalg.norm(x, "fro", [1, 2]), paddle.linalg.matrix_norm(x, keepdim=True)],
        X,
    ),
    "det": (paddle.linalg.det, feed(-2, 4, 4)),
    "roi_pool": (
        lambda x, boxes, counts: vision.roi_pool(x, boxes, counts, (3, 2), 0.5),
        IMAGE,
        Feed(np.float32([[0, 1, 9, 11], [3, 3, 2, 2], [-8, 5, 5, 30], [20, 20, 24, 24]]), [-1, 4]),
        given([1, 3], "int32"),
    ),
}

ROIS = given([[0, 0, 9, 7], [2.5, 1, 13, 5.5], [4, 4, 4.5, 4.2], [-3, -2, 20, 15]], "float32")
PRIORS = given([[0, 0, 4, 5], [1, 2, 6, 4], [3, 1, 9, 9]], "float32")

DETECTION = {
    "roi_align": (
        lambda x, rois, counts: [
            vision.roi_align(x, rois, counts, (2, 3), 0.5, ratio, aligned)
            for ratio in (-1, 2)
            for aligned in (False, True)
        ],
        *(IMAGE, Feed(ROIS.array, [-1, 4]), given([1, 3], "int32")),
    ),
    "deform_conv2d": (
        lambda x, offset, w, mask: [
            vision.deform_conv2d(x, offset, w, None, 2, 1, 1, 2, 2, m) for m in (mask, None)
        ],
        *(IMAGE, feed(-2, 36, -3, -4), feed(6, 2, 3, 3), feed(-2, 18, -3, -4)),
    ),
    "yolo_box": (
        lambda x, size: vision.yolo_box(x, size, [10, 13, 16, 30], 2, 0.4, 8, scale_x_y=1.1),
        *(feed(-2, 14, -3, -4), given([[60, 80], [30, 50]], "int32")),
    ),
    "yolo_box aware of IoU": (
        lambda x, size: vision.yolo_box(x, size, [10, 13, 16, 30], 2, 0.4, 8, False, iou_aware=True),
        *(feed(-2, 16, -3, -3), given([[60, 80], [30, 50]], "int32")),
    ),
    "prior_box": (
        lambda x, image: [
            vision.prior_box(
                x,
                image,
                [2.0, 4.0],
                [5.0, 8.0],
                [2.0],
                flip=True,
                clip=order,
                min_max_aspect_ratios_order=order,
            )
            for order in (False, True)
        ],
        *(IMAGE, feed(-2, 3, -24, -21)),
    ),
    "box_coder decodes": (
        lambda priors, deltas: [
            vision.box_coder(priors, [0.1, 0.1, 0.2, 0.2], deltas, "decode_center_size", not axis, axis)
            for axis in (0, 1)
        ],
        *(PRIORS, feed(3, 3, 4)),
    ),
    "box_coder encodes": (vision.box_coder, PRIORS, feed(3, 4, low=0.1), ROIS),
    "nms": (lambda boxes: vision.nms(boxes, 0.15), ROIS),
    "distribute_fpn_proposals": (
        lambda rois, counts: vision.distribute_fpn_proposals(rois, 2, 4, 3, 6, rois_num=counts),
        *(Feed(ROIS.array, [-1, 4]), given([1, 3], "int32")),
    ),
}


def grown_array(x, count):
    def step(i, state, array):
        state = paddle.tanh(state + x)
        paddle.tensor.array_write(state, i, array)
        return i + 1, state, array

    start = [paddle.zeros([1], "int64"), x * 0.5, paddle.tensor.create_array("float32")]
    _, state, array = paddle.static.nn.while_loop(lambda i, *_: i < count, step, start)
    joined = [
        paddle.tensor.manipulation.tensor_array_to_tensor(array, 1, stack)[0] for stack in (True, False)
    ]
    second = paddle.tensor.array_read(array, paddle.ones([1], "int64"))
    return state, joined, second, paddle.tensor.array_length(array)


def branches(x):
    return paddle.static.nn.cond(x.mean() > 0, lambda: (x * 2, paddle.exp(x)), lambda: (x - 1, x))


def nested(x):
    def step(total):
        return [paddle.static.nn.cond(total.mean() > 5, lambda: total * 2, lambda: total + x)]

    return paddle.static.nn.while_loop(lambda total: total.mean() < 40, step, [x * 1])


def growing(x):
    return paddle.static.nn.while_loop(
        lambda y: paddle.shape(y)[0] < 7, lambda y: [paddle.concat([y, y[-1:] * 2])], [x * 1]
    )


CONTROL = {
    "if, taken": (branches, POSITIVE),
    "if, not taken": (branches, feed(-2, 5, low=-3, high=-1)),
    "if on a size": (
        lambda x: paddle.static.nn.cond(paddle.shape(x)[0] > 1, lambda: x[1:], lambda: x * 1),
        X,
    ),
    "if inside while": (nested, POSITIVE),
    "while that never runs": (nested, feed(-2, 5, low=50, high=60)),
    "while with a growing tensor": (growing, UNIT),
    "while with a tensor array": (grown_array, UNIT, given([3], "int64")),
}


def smoothed(mode, corners):
    def function(x):
        asked = [
            dict(size=[3, 4]),
            dict(size=[1, 19]),
            dict(size=[2, 17]),
            dict(scale_factor=0.6),
            dict(scale_factor=[1.05, 1.7]),
        ]
        return [F.interpolate(x, mode=mode, antialias=True, align_corners=corners, **how) for how in asked]

    return function, feed(-2, 2, -13, -17)


def spectra(x):
    calls = [
        paddle.fft.rfft(x, norm="ortho"),
        paddle.fft.rfft(x, 7, axis=1),
        paddle.fft.fft2(x, s=[5, 9]),
        paddle.fft.ifftn(paddle.complex(x, x * x), norm="forward"),
        paddle.fft.ihfft(x),
    ]
    return list(map(paddle.as_real, calls))


def filtered(x):
    z = paddle.fft.rfft2(x)
    return (
        paddle.fft.irfft2(z * z.conj()[:1] / (z.abs() + 1)),
        paddle.fft.irfft(z, 7),
        paddle.fft.hfft(z, norm="ortho"),
    )


def complex_arithmetic(x, y):
    a, b = paddle.complex(x, y), paddle.as_complex(paddle.stack([y * y + 1, x], -1))
    calls = [
        a + b,
        a - x,
        a * 2 + 1,
        a / b,
        a @ b.transpose([0, 2, 1]),
        paddle.exp(a),
        paddle.concat([a, b], 1)[:, 1:],
    ]
    calls += [
        a.sum(1),
        x.astype("complex64") * b,
        paddle.fft.fftshift(a, 1),
        paddle.where(x > 0, a, b),
        paddle.zeros([2], "complex64"),
    ]
    calls += [
        (a + 2j) * (1 - 1j),
        paddle.static.setitem(a * 1, 0, 3 + 1j),
        F.pad(a, [0, 0, 0, 1, 1, 2], value=3.0),
    ]
    return [
        *map(paddle.as_real, calls),
        paddle.complex(x * 0, x).astype("bool"),
        a.abs(),
        paddle.angle(a),
        a.real(),
        a.imag(),
        paddle.shape(a),
    ]


def spectrogram(x):
    z = paddle.signal.stft(x, 8, 3, normalized=True)
    return z.abs(), paddle.signal.istft(z, 8, 3)


def framed(x):
    frames = [paddle.signal.frame(x, 4, 3, axis) for axis in (0, -1)]
    return frames, [paddle.signal.overlap_add(y, 2, axis) for y, axis in zip(frames, (0, -1))]


#: Paddle 3.3 can write none of these in the legacy format.
SIGNALS = {
    **{
        f"antialiased {mode}, align_corners={corners}": smoothed(mode, corners)
        for mode in ("bilinear", "bicubic")
        for corners in (False, True)
    },
    "spectra": (spectra, feed(-2, 6, -8)),
    "long spectra": (
        lambda x: [paddle.as_real(z := paddle.fft.rfft(x)), paddle.fft.irfft(z, 1155)],
        feed(-2, 1200),
    ),
    "a filter in the spectrum": (filtered, feed(-2, 5, 6)),
    "complex arithmetic": (complex_arithmetic, X, Y),
    "spectrogram": (spectrogram, feed(2, 40)),
    "frames": (framed, feed(-9, -11)),
}

CASES = SIGNALS | ELEMENTWISE | REDUCING | SHAPING | INDEXING | NETWORK | DETECTION | CONTROL

# Paddle 3.3 cannot write these in the legacy format. `legacy_cases` has rows for their legacy ops.
PIR_ONLY = {
    *SIGNALS,
    *("diagonal", "solve", "swiglu"),
    *("gelu by tanh", "softplus past its threshold", "round to decimals", "logical ops on floats", "isclose"),
    *("sum", "amax", "amin", "logsumexp", "var", "std", "all and any", "sum widens integers", "argmax"),
    *(
        "argmin",
        "normalize",
        "biased var",
        "expand_as",
        "roll",
        "tril and triu",
        "index_put",
        "index_put by a mask",
        "lerp",
    ),
    *("grid_sample", "grid_sample of a volume"),
}
