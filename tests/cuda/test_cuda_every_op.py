"""Each class of op runs on the GPU, and so do the compositions that only front ends make."""

import numpy as np
import pytest

import oarlock
from oarlock import ops
from oarlock.ir import I32, Node, Op, Symbol, regions
from tests.cuda.cases import CASES, SAME, Case
from tests.onnx_frontend import harness, test_onnx_attention

BASES = {ops.Control, ops.Convolution, ops.IndexMap, ops.Pointwise, ops.Suppression, ops.Windowed}


def codes(x, dtype="int8"):
    return ops.cast(ops.cast(x * 37, "int32"), dtype)


def suppressed(kind, **attributes):
    def function(corners, scores):
        boxes = ops.concat([corners, corners + 4], -1)
        rows, kept = Node(kind(count=Symbol("kept"), **attributes), [boxes, scores + 4]).outputs
        return ops.cast(rows, "float32") * ops.reshape(kept, [kept.shape[0], 1])

    return Case(function, [(2, 1, 12, 2), (2, 3, 12)], exact=False)


def dequantized_blocks(x, scale):
    unpacked = ops.Unpack(4)(codes(x, "uint8"))
    return ops.DequantizeBlocks(1, 8)(unpacked, scale, codes(scale, "uint8"))


def dynamic_product(x, w):
    x, scale, zero = ops.quantize_dynamically(ops.Roundable()(x))
    return ops.dequantize(ops.integer_layer(ops.MatMul(), x, zero, codes(w), None), scale)


def integer_conv(x, w):
    layer = ops.Conv((1, 1), SAME, (1, 1), 1)
    return ops.integer_layer(layer, codes(x, "uint8"), ops.constant(9, "uint8"), codes(w), None)


def spectrum(x):
    y = ops.fourier(ops.Complex(x, -x), n := x.shape[-1], n)
    return ops.concat([y.real, y.imaginary, ops.fourier_to_real(y, n)], -1)


def dominant(x):
    return x + ops.constant(20 * np.eye(4), "float32")


def first_of(x, count):
    (length,) = ops.sizes_of(ops.cast(abs(count) + 1, "int64"))
    return ops.narrow(ops.expect_at_least(x, x.shape[0], length, "it is too short"), 0, 0, length)


def branch(x):
    return ops.if_else(ops.reduce_sum(x) > 0, lambda: [x * 2], lambda: [ops.concat([x, x], 0)])[0]


ROWS = {
    "quantise": Case(lambda x: ops.quantize(x, ops.constant(0.4), ops.constant(3, "uint8")), [(5, 7)]),
    "a table of bytes": Case(
        lambda x: ops.MapBytes(bytes(range(255, -1, -1)), np.dtype("uint8"))(codes(x)), [(5, 7)]
    ),
    "blocks of 4-bit codes": Case(dequantized_blocks, [(3, 8), (3, 2)], free=0),
    "a dynamic product": Case(dynamic_product, [(5, 16), (16, 8)], exact=False),
    "an integer convolution": Case(integer_conv, [(2, 5, 5, 4), (3, 3, 4, 8)]),
    "greedy suppression": suppressed(ops.GreedySuppression, iou_threshold=0.3),
    "matrix suppression": suppressed(ops.MatrixSuppression, decayed_threshold=1),
    "nothing survives": suppressed(ops.GreedySuppression, score_threshold=9),
    "an axis that may be 1": Case(lambda x: ops.Expand((5, 4))(x), [(5, 4)]),
    "a length from data": Case(first_of, [(6, 2), (1,)]),
    "a branch": Case(branch, [(4, 3)]),
    "a fold": Case(
        lambda x: ops.fold(lambda h, row: [h * 2 + row], [ops.reduce_sum(x, 0)], [x])[0], [(4, 3)]
    ),
    "a reshaped branch": Case(lambda x: ops.flatten(branch(x), 0), [(4, 3)]),
    "reshaped positions": Case(lambda x: ops.flatten(ops.nonzero(x), 0), [(4, 3)]),
    "positions in a concatenation": Case(
        lambda x: ops.concat([ops.nonzero(x), ops.nonzero(x + 1)], 0), [(4, 3)]
    ),
    "a seeded draw": Case(lambda x: x + ops.random_uniform(x.shape, x.dtype, 7, 0, 1), [(4, 3)]),
    "a fresh draw": Case(lambda x: ops.random_uniform(x.shape, x.dtype, None, 4, 5) > x, [(4, 3)]),
    "bits": Case(lambda x: ops.Bitcast(I32, x.dtype)(x), [(4, 3)]),
    "narrowing": Case(lambda x: ops.narrowed(x / 7, np.dtype("float16")), [(4, 3)]),
    "windows": Case(lambda x: ops.Unfold(1, 3, 2)(x), [(2, 9, 3)]),
    "a Fourier transform": Case(spectrum, [(2, 200)], exact=False),
    "a search": Case(lambda x, row: ops.search_sorted(ops.cumsum(abs(row), 0), x * x), [(4, 3), (9,)]),
    "unique values": Case(lambda x: ops.unique(x)[1], [(20,)]),
    "a linear system": Case(
        lambda a, b: ops.solve(dominant(a), b), [(2, 4, 4), (2, 4, 3)], free=0, exact=False
    ),
    "a determinant": Case(lambda a: ops.determinant(dominant(a)), [(2, 4, 4)], exact=False),
}


def classes_in(graph):
    for node in graph.nodes:
        yield type(node.op)
        for region in regions(node.op).values():
            yield from classes_in(region)


def descendants(base):
    return {kind for child in base.__subclasses__() for kind in (child, *descendants(child))}


def test_each_class_of_op_is_in_a_case():
    """A new op needs a row here, or a test that the GPU refuses it by name."""
    defined = {kind for kind in descendants(Op) if kind.__module__.startswith("oarlock.ops.")}
    tested = {kind for case in (CASES | ROWS).values() for kind in classes_in(case.build("float32")[0])}
    assert defined - BASES - tested == set()


@pytest.mark.parametrize(
    "passes", [[], pytest.param(None, marks=pytest.mark.slow)], ids=["as built", "optimised"]
)
@pytest.mark.parametrize("name", ROWS)
def test_the_op_gives_what_the_reference_does(name, passes, driver):
    ROWS[name].check(passes=passes)


ATTENTIONS = test_onnx_attention.ATTENTIONS | test_onnx_attention.OTHERS


@pytest.mark.slow
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name, driver):
    model, feeds = ATTENTIONS[name]
    on_gpu = oarlock.load(model.SerializeToString(), target="cuda", cache_bytes=True)
    harness.assert_same(on_gpu.run(feeds), harness.interpreted(model, feeds), atol=1e-5)


def test_a_sequence_that_grows_in_a_loop(driver):
    model = harness.parse("""
        f (int64 n, float[2] x) => (seq(float[2]) items, float[?] joined) {
            none = SequenceEmpty()
            items = Loop(n, , none) <body = g (int64 i, bool go, seq(float[2]) before)
                    => (bool again, seq(float[2]) after) {
                again = Identity(go)
                step = Cast <to = 1> (i)
                item = Mul(x, step)
                after = SequenceInsert(before, item)
            }>
            joined = ConcatFromSequence <axis = 0> (items)
        }""")
    on_gpu = oarlock.load(model.SerializeToString(), target="cuda", cache_bytes=True)
    items, joined = on_gpu.run([np.array(3), np.float32([1, 2])])
    assert [item.tolist() for item in items] == joined.reshape(3, 2).tolist() == [[0, 0], [1, 2], [2, 4]]
