"""Single layers in each of ONNX's quantised forms, against ONNX Runtime with its optimiser off."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import oarlock
from oarlock import frontends, ir, passes
from oarlock.ir.distances import relative_error
from tests.quantized.onnx_models import Builder
from tests.quantized.support import codes

INTEGER, NARROW = ("int8 tile", "int16 8-bit weights tile", "depthwise"), ("8-bit weights", "blocks of")
STEP = np.float32(0.031)


def floats(b, *shape):
    return b.rng.standard_normal(shape, np.float32)


def scales(b, *shape):
    return b.rng.uniform(0.002, 0.01, shape).astype("float32")


def zero_point(b, dtype, *shape):
    middle = 0 if np.iinfo(dtype).min else np.iinfo(dtype).max // 2
    return (middle + b.rng.integers(-9, 9, shape)).astype(dtype)


def weights(b, shape, axis=None, dtype="int8", shifted=False, in_graph=False):
    each = () if axis is None else (shape[axis],)
    scale = scales(b, *each)
    zero = zero_point(b, dtype, *each) if shifted or dtype == "uint8" else np.zeros(each, dtype)
    attributes = {} if axis is None else dict(axis=axis)
    if in_graph:  # as a network that was trained with its quantisers is exported
        return b.rounded(floats(b, *shape) / 3, scale, zero, **attributes), scale
    return b.dequantized(codes(b.rng, shape, dtype), scale, zero, **attributes), scale


def qdq(op, x, w, axis=None, *, bias=None, after=None, activations="uint8", stored=None, **attributes):
    """A layer between quantisers. Its `bias` is a dtype and a length."""

    def build(b):
        step = STEP / 256 ** (np.dtype(activations).itemsize - 1)
        operands = [b.rounded(b.input(floats(b, *x)), step, zero_point(b, activations))]
        filters, scale = weights(b, w, axis, **stored or {})
        match bias:
            case ("float32", length):
                operands += [filters, floats(b, length)]
            case ("int32", length):
                sums = b.rng.integers(-9999, 9999, length, np.int32)
                operands += [filters, b.dequantized(sums, np.resize(scale * step, length), axis=0)]
            case None:
                operands += [filters]
        y = b.op(op, *operands, **attributes)
        return (
            b.op("Clip", y, np.float32(-0.4), np.float32(6))
            if after == "Clip"
            else b.op(after, y)
            if after
            else y
        )

    return build


IMAGE, FILTER, PADS = (1, 16, 9, 11), (40, 16, 3, 3), dict(pads=[1, 1, 1, 1])
conv = partial(qdq, "Conv", IMAGE, FILTER, **PADS)
QDQ = {
    "per tensor": conv(bias=("int32", 40)),
    "per channel": conv(0, bias=("int32", 40)),
    "signed activations": conv(0, activations="int8"),
    "unsigned weights": conv(stored=dict(dtype="uint8")),
    "a zero point for each channel": conv(0, stored=dict(shifted=True)),
    "a float bias": conv(0, bias=("float32", 40)),
    "Relu before the quantiser": conv(0, bias=("int32", 40), after="Relu"),
    "Clip before the quantiser": conv(0, activations="int8", after="Clip"),
    "weights that the graph quantises": conv(0, activations="int8", stored=dict(in_graph=True)),
    "the same, per tensor": qdq("MatMul", (9, 96), (96, 70), stored=dict(in_graph=True)),
    "depthwise": qdq("Conv", IMAGE, (16, 1, 3, 3), 0, group=16, bias=("int32", 16), **PADS),
    "a signal": qdq("Conv", (2, 16, 30), (24, 8, 5), 0, group=2, pads=[2, 1]),
    "SAME padding": qdq("Conv", IMAGE, FILTER, 0, auto_pad="SAME_LOWER", strides=[2, 2]),
    "transposed": qdq("ConvTranspose", IMAGE, (16, 24, 2, 2), 1, strides=[2, 2], bias=("int32", 24)),
    "transposed in groups": qdq("ConvTranspose", IMAGE, (16, 6, 3, 3), 1, strides=[2, 2], group=4, **PADS),
    "transposed, depthwise": qdq("ConvTranspose", IMAGE, (16, 1, 4, 4), 0, strides=[2, 2], group=16),
    "MatMul": qdq("MatMul", (2, 9, 96), (96, 70), 1),
    "MatMul of a vector": qdq("MatMul", (96,), (96, 70), 1),
    "MatMul in batches": qdq("MatMul", (3, 9, 40), (3, 40, 50)),
    "Gemm": qdq("Gemm", (9, 96), (96, 70), 1, bias=("int32", 70)),
    "Gemm with transB": qdq("Gemm", (9, 96), (70, 96), 0, transB=1, bias=("int32", 70), after="Relu"),
    "Gemm with everything": qdq(
        "Gemm", (96, 9), (70, 96), 0, transA=1, transB=1, alpha=0.7, beta=1.3, bias=("float32", 70)
    ),
    "two activations": lambda b: b.op(
        "MatMul",
        *(b.rounded(b.input(floats(b, 2, 24, 24)), STEP, zero_point(b, t)) for t in ("uint8", "int8")),
    ),
}
WIDER_QDQ = {
    "int16 activations": conv(0, activations="int16", bias=("int32", 40)),
    "uint16 activations": qdq("MatMul", (9, 96), (96, 70), 1, activations="uint16"),
}


def random_qdq(b):
    rng, groups = b.rng, int(b.rng.choice([1, 1, 2, 3, 8]))
    depth, columns, transposed = *rng.integers(1, 20, 2).tolist(), rng.random() < 0.3
    kernel, strides, dilations = (rng.integers(1, most, 2).tolist() for most in (5, 3, 3))
    w = (groups * depth, columns) if transposed else (groups * columns, depth)
    return qdq(
        "ConvTranspose" if transposed else "Conv",
        (int(rng.integers(1, 3)), groups * depth, *rng.integers(8, 20, 2).tolist()),
        (*w, *kernel),
        rng.choice([None, int(transposed)]),
        bias=[None, ("int32", groups * columns), ("float32", groups * columns)][rng.integers(3)],
        after=rng.choice([None, "Relu", "Clip", "HardSwish"]),
        activations=str(rng.choice(["int8", "uint8"])),
        stored=dict(dtype=str(rng.choice(["int8", "uint8"])), in_graph=rng.random() < 0.3),
        group=groups,
        strides=strides,
        dilations=dilations,
        pads=rng.integers(0, 3, 4).tolist(),
    )(b)


def on_codes(op, x, w, each=(), dtypes=("uint8", "int8"), **attributes):
    """An op that takes codes. The weights have a scale for `each`."""

    def build(b):
        a, a_zero = b.input(codes(b.rng, x, dtypes[0])), zero_point(b, dtypes[0])
        stored = codes(b.rng, w, dtypes[1])
        w_zero = np.full(each, zero_point(b, "uint8") if dtypes[1] == "uint8" else 0, dtypes[1])
        if op.endswith("Integer"):
            return b.op(op, a, stored, a_zero, w_zero, **attributes)
        operands, result = [a, STEP, a_zero, stored, scales(b, *each), w_zero], [np.float32(0.33), a_zero]
        bias = [b.rng.integers(-9999, 9999, w[0], np.int32)] * (op != "QLinearMatMul")
        return b.op(op, *operands, *(bias + result if op.endswith("QGemm") else result + bias), **attributes)

    return build


SIGNED, UNSIGNED = ("int8", "int8"), ("uint8", "uint8")
ON_CODES = {
    "QLinearConv": on_codes("QLinearConv", IMAGE, FILTER, **PADS),
    "QLinearConv per channel": on_codes("QLinearConv", IMAGE, FILTER, (40,), SIGNED, **PADS),
    "QLinearConv, depthwise": on_codes(
        "QLinearConv", IMAGE, (16, 1, 3, 3), (16,), UNSIGNED, group=16, **PADS
    ),
    "QLinearMatMul": on_codes("QLinearMatMul", (2, 9, 96), (96, 70), (70,)),
    "QLinearMatMul, unsigned": on_codes("QLinearMatMul", (2, 9, 96), (2, 96, 70), (), UNSIGNED),
    "QGemm": on_codes("com.microsoft.QGemm", (9, 96), (70, 96), (70,), transB=1),
    "ConvInteger": on_codes(
        "ConvInteger", IMAGE, (40, 4, 3, 3), (), UNSIGNED, group=4, strides=[2, 1], **PADS
    ),
    "MatMulInteger": on_codes("MatMulInteger", (9, 96), (96, 70), (70,), SIGNED),
}


def dynamic(op, x, w, dtype, **attributes):
    def build(b):
        a, scale, zero = b.op("DynamicQuantizeLinear", b.input(floats(b, *x)), outputs=3)
        sums = b.op(op, a, codes(b.rng, w, dtype), zero, zero_point(b, dtype), **attributes)
        return b.op("Mul", b.op("Cast", sums, to=1), b.op("Mul", scale, scales(b)))

    return build


DYNAMIC = {
    "a dynamic product": dynamic("MatMulInteger", (2, 9, 96), (96, 70), "int8"),
    "a dynamic convolution": dynamic("ConvInteger", IMAGE, FILTER, "uint8", **PADS),
    "a dynamic depthwise one": dynamic("ConvInteger", IMAGE, (16, 1, 3, 3), "uint8", group=16, **PADS),
    "DynamicQuantizeMatMul": lambda b: b.op(
        "com.microsoft.DynamicQuantizeMatMul",
        *(b.input(floats(b, 9, 96)), codes(b.rng, (96, 70), "int8"), scales(b, 70), None, floats(b, 70)),
    ),
}


def n_bits(
    bits=4, block=32, depth=128, zeros=None, dtype="float32", groups=None, bias=False, rows=5, **attributes
):
    def build(b, columns=72):
        count = -(-depth // block)
        stored = codes(b.rng, (columns, count, block * bits // 8))
        packed = codes(b.rng, (columns, -(-count * bits // 8)))
        zero = {"packed": packed, "floats": b.rng.uniform(5, 9, (columns, count)).astype(dtype), None: None}[
            zeros
        ]
        g_idx = groups and groups(b.rng, np.arange(depth, dtype="int32") // block)
        x, addend = b.input(floats(b, 2, rows, depth).astype(dtype)), floats(b, columns).astype(dtype)
        operands = x, stored, scales(b, columns, count).astype(dtype), zero, g_idx, addend if bias else None
        return b.op(
            "com.microsoft.MatMulNBits",
            *operands,
            K=depth,
            N=columns,
            bits=bits,
            block_size=block,
            **attributes,
        )

    return build


def narrow(b, shape, dtype):
    ends = ml_dtypes.iinfo(dtype)
    return b.rng.integers(ends.min, ends.max + 1, shape).astype(dtype)


def blocked(dtype, axis=0, block=32, zeros=False, op="MatMul", **attributes):
    def build(b):
        shape = (112, 72) if op == "MatMul" else (72, 112)
        each = (
            tuple(-(-n // block) if i == axis else n for i, n in enumerate(shape))
            if block
            else (shape[axis],)
        )
        parameters = scales(b, *each), narrow(b, each, dtype) if zeros else None
        w = b.dequantized(narrow(b, shape, dtype), *parameters, axis=axis, block_size=block)
        return b.op(op, b.input(floats(b, 5, 112)), w, **attributes)

    return build


WEIGHTS_ONLY = {
    **{f"{bits} bits": n_bits(bits) for bits in (2, 4, 8)},
    **{f"{bits} bits with zero points": n_bits(bits, depth=96, zeros="packed") for bits in (2, 4, 8)},
    "a ragged block and a bias": n_bits(block=64, depth=100, bias=True),
    "one row": n_bits(block=16, rows=1),
    "groups in another order": n_bits(groups=lambda rng, groups: rng.permutation(groups)),
    "accuracy level 1": n_bits(accuracy_level=1),
    "int4 in blocks": blocked(ml_dtypes.int4),
    "uint4 in blocks, with zero points": blocked(ml_dtypes.uint4, zeros=True),
    "int4 by column": blocked(ml_dtypes.int4, 1, 0),
    "int8 in blocks, transposed": blocked(np.int8, 1, 16, op="Gemm", transB=1),
    "uint8 by column, with zero points": blocked(np.uint8, 1, 0, zeros=True),
    "int8 filters": lambda b: b.op("Conv", b.input(floats(b, *IMAGE)), weights(b, FILTER, 0)[0], **PADS),
}
#: No kernel takes these as they are stored.
WIDENED = {
    "zero points that are floats": n_bits(zeros="floats"),
    "groups of any size": n_bits(groups=lambda rng, groups: rng.choice(groups, len(groups))),
    "blocks across the columns": blocked(ml_dtypes.int4, 1, 8),
    "a scale for each row": blocked(np.int8, 0, 0),
    "int16 weights": blocked(np.int16, 1, 0),
    "filters with zero points": lambda b: b.op(
        "Conv", b.input(floats(b, *IMAGE)), weights(b, FILTER, 0, shifted=True)[0], **PADS
    ),
}
ROUGH = {  # and the relative error that they allow
    "accuracy level 4": (n_bits(zeros="packed", accuracy_level=4), 1e-2),
    "accuracy level 4 with 8 bits": (n_bits(8, 128, 256, accuracy_level=4), 1e-2),
    "float16": (n_bits(dtype="float16", bias=True), 1e-3),
}


def requantized(dtype, block):
    def build(b):
        each = (6, -(-40 // block)) if block else (40,)
        x = b.input(floats(b, 6, 40) / 20)
        return b.rounded(x, scales(b, *each), narrow(b, each, dtype), axis=1, block_size=block)

    return build


QUANTISERS = {
    f"{np.dtype(dtype)} in blocks of {block}": requantized(dtype, block)
    for dtype in (ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint16)
    for block in (0, 16)
}


@pytest.fixture(params=["rewritten", pytest.param("compiled", marks=pytest.mark.slow)])
def run(request):
    return _compiled if request.param == "compiled" else _rewritten


def _optimised(b, output):
    return passes.optimize(frontends.read(frontends.ModelBytes.of(b.model(output).SerializeToString(), None)))


def _rewritten(b, output, kernels=()):
    graph = _optimised(b, output)
    if kernels == INTEGER:
        assert [node.op.name for node in graph.nodes if node.op.dense] == ["integer_layer"]
    return ir.interpret(graph, list(b.feeds.values()))[0]


def _compiled(b, output, kernels=()):
    model = oarlock.load(b.model(output).SerializeToString())
    algorithms = " ".join(launch.work.algorithm for launch in model.profile(b.feeds))
    assert not kernels or any(kernel in algorithms for kernel in kernels), algorithms
    return model.run(b.feeds)[0]


def check_codes_but_for_ties(b, y, run, kernels):
    (exact,) = b.on_onnxruntime(y)
    step = np.float32(np.abs(exact).max() / 150)  # so that some saturate
    result = b.op("QuantizeLinear", y, step, np.int8(-5))
    differences = np.abs(run(b, result, kernels).astype(int) - b.on_onnxruntime(result)[0])
    is_tie = np.abs(exact / step % 1 - 0.5) < 2e-4
    assert (differences <= is_tie).all()


@pytest.mark.parametrize("name", QDQ | WIDER_QDQ)
def test_a_layer_between_quantisers_gives_the_same_codes_but_for_ties(name, run):
    check_codes_but_for_ties(
        b := Builder(), (QDQ | WIDER_QDQ)[name](b), run, INTEGER if name in QDQ else NARROW
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions_between_quantisers(seed, run):
    check_codes_but_for_ties(b := Builder(seed), random_qdq(b), run, INTEGER if run is _rewritten else ())


@pytest.mark.parametrize("name", ON_CODES | DYNAMIC | QUANTISERS)
def test_an_op_on_codes_is_exact(name, run):
    y = (ON_CODES | DYNAMIC | QUANTISERS)[name](b := Builder())
    actual, (expected,) = run(b, y, () if name in QUANTISERS else INTEGER), b.on_onnxruntime(y)
    assert actual.dtype == expected.dtype and relative_error(actual, expected) < 1e-7


@pytest.mark.parametrize("name", WEIGHTS_ONLY | WIDENED | ROUGH)
def test_a_float_layer_takes_narrow_weights(name, run):
    build, tolerance = ROUGH.get(name) or ((WEIGHTS_ONLY | WIDENED)[name], 1e-6)
    y = build(b := Builder())
    actual, (expected,) = run(b, y, () if name in WIDENED else NARROW), b.on_onnxruntime(y)
    assert actual.dtype == expected.dtype and relative_error(actual, expected) < tolerance


def test_groups_keep_their_zero_points(run):
    """ONNX Runtime drops packed zero points where there is a g_idx, even one that changes nothing."""
    plain, grouped = Builder(), Builder()
    (expected,) = plain.on_onnxruntime(n_bits(zeros="packed")(plain))
    y = n_bits(zeros="packed", groups=lambda rng, groups: groups)(grouped)
    assert relative_error(run(grouped, y, NARROW), expected) < 1e-6
