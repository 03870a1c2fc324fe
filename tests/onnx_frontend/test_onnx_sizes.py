"""No size, count of detections or flag makes a valid model fail or compile again."""

import logging

import numpy as np
import pytest

from oarlock.errors import InputError
from oarlock.frontends.onnx import translate
from tests.onnx_frontend.harness import assert_same, loaded, onnx_runtime, parse


def floats(*shape):
    return np.random.default_rng(shape).uniform(-2, 2, shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def constants(**named):
    """Nodes for int64 scalars and vectors."""
    return " ".join(
        f"{name} = Constant <value_int{'s' * isinstance(x, list)} = {x}> ()" for name, x in named.items()
    )


HITS = [(np.float32(x),) for x in ([-1, 2, -3], [1, 2, 3], [-1, -2, -3], [4], [-4])]
FOUND = "zero = Constant <value_float = 0.0> ()  is_hit = Greater (x, zero)  at = NonZero (is_hit)"
PAIRS = [(floats(a), floats(b)) for a, b in [(3, 3), (1, 19), (19, 1), (1, 1), (0, 1), (1, 0)]]
PICTURES = [(floats(*shape),) for shape in [(1, 2, 5, 7), (2, 2, 1, 3), (1, 2, 3, 1), (1, 2, 1, 1)]]
TRIPS = [(floats(3, 2), np.int64(n)) for n in (3, 1, 2)]


def collected(item, join):
    """A loop that appends what the nodes `item` make of x and the trip's number i."""
    return f"""(float[R, C] x, int64 n) => (y) {{
        {constants(zero=[0], one=[1])}  none = SequenceEmpty ()
        all = Loop (n, , none) <body = b (int64 i, bool go, seq(float) old) => (bool on, seq(float) new) {{
            on = Identity (go)  at = Unsqueeze (i, zero)  end = Add (at, one)  {item}
            new = SequenceInsert (old, item) }}>
        y = ConcatFromSequence <{join}> (all) }}"""


#: A graph, and the inputs of several runs.
CASES = {
    "a squeeze of the hits": (f"(float[N] x) => (y) {{ {FOUND}  y = Squeeze (at) }}", HITS),
    "a gather at the squeezed hits": (
        f"(float[N] x) => (y, s) {{ {FOUND}"
        " i = Squeeze (at)  v = Gather (x, i)  y = Neg (v)  s = Shape (v) }",
        HITS,
    ),
    "ranks that agree again": (
        f"""(float[N] x) => (y) {{ {FOUND} {constants(flat=[-1])}
            i = Squeeze (at)  v = Gather (x, i)  w = Reshape (v, flat)  y = Concat <axis = 0> (w, x) }}""",
        HITS,
    ),
    "a squeeze of any of four axes": ("(float[N, C, H, W] x) => (y) { y = Squeeze (x) }", PICTURES),
    "a squeeze around a fixed axis": ("(float[N, 2, H, W] x) => (y) { y = Squeeze (x) }", PICTURES),
    "two squeezes that meet": (
        "(float[N] a, float[M] b) => (y) { p = Squeeze(a) q = Squeeze(b) s = Add(p, q) y = Squeeze(s) }",
        PAIRS,
    ),
    "a squeeze that PyTorch exports as an If": (
        f"""(float[N] x) => (y) {{ {FOUND} {constants(one=[1])}
            shape = Shape (at)  n = Gather (shape, one)  is_one = Equal (n, one)
            i = If (is_one) <then_branch = t () => (a) {{ a = Squeeze (at, one) }},
                             else_branch = e () => (b) {{ b = Identity (at) }}>
            y = Gather (x, i) }}""",
        HITS,
    ),
    "one hit broadcasts": (
        f"(float[N] x) => (y) {{ {FOUND}  v = Compress (x, is_hit)  y = Add (v, x) }}",
        [*HITS[:2], *HITS[3:]],
    ),
    "either length is 1": ("(float[N] a, float[M] b) => (y) { s = Sub (a, b)  y = Mul (s, a) }", PAIRS),
    "a mean of what was broadcast": (
        "(float[N] a, float[M] b) => (y) { s = Add (a, b)  y = ReduceMean (s) }",
        PAIRS[:4],
    ),
    "a choice among three lengths": (
        "(float[N] a, float[M] b) => (y) { c = Less (a, b)  y = Where (c, b, a) }",
        PAIRS,
    ),
    "an expansion to another input's shape": (
        "(float[N] a, float[M] b) => (y) { s = Shape (b)  y = Expand (a, s) }",
        PAIRS[:4],
    ),
    "a batch of one in a product": (
        "(float[N, 2, 3] a, float[M, 3, 4] b) => (y) { y = MatMul (a, b) }",
        [(floats(n, 2, 3), floats(m, 3, 4)) for n, m in [(2, 2), (1, 3), (3, 1)]],
    ),
    "a bias of any batch and size after a convolution": (
        """(float[N, 2, H, W] x, float[M, 1, P, Q] b) => (y) <float[1, 2, 1, 1] w = {1, 2}>
            { c = Conv (x, w)  y = Add (c, b) }""",
        [
            (floats(n, 2, 3, 4), floats(*b))
            for n, b in [(1, (2, 1, 3, 4)), (2, (1, 1, 1, 4)), (2, (2, 1, 3, 1))]
        ],
    ),
    "a convolution less its second row": (
        f"""(float[N, 2, H, W] x) => (y) <float[1, 2, 1, 1] w = {{1, 2}}> {{ {constants(one=[1], two=[2])}
            c = Conv <strides = [2, 1]> (x, w)  row = Slice (c, one, two, two)  y = Sub (c, row) }}""",
        PICTURES,
    ),
    "convolutions of two pictures": (
        """(float[N, 2, H, W] a, float[M, 2, P, Q] b) => (y) <float[1, 2, 1, 1] w = {1, 2}>
            { c = Conv <strides = [2, 1]> (a, w)  d = Conv <strides = [2, 1]> (b, w)  y = Add (c, d) }""",
        [PICTURES[0] + PICTURES[3], PICTURES[1] + PICTURES[2]],
    ),
    "a division by the last row": (
        f"""(float[N, C, H, W] x) => (y) {{ {constants(start=[-1], end=[2**63 - 1], axis=[2])}
            last = Slice (x, start, end, axis)  y = Div (x, last) }}""",
        PICTURES,
    ),
    **{
        f"a picture smaller than the window of {pool}": (
            f"(float[N, 2, H, W] x) => (y) {{ y = {pool}, kernel_shape = [3, 2], strides = [2, 2]> (x) }}",
            PICTURES,
        )
        for pool in ("MaxPool <ceil_mode = 0", "MaxPool <ceil_mode = 1", "AveragePool <ceil_mode = 0")
    },
    **{
        f"a {mode} resize to sizes that are an input": (
            f"""(float[N, 2, H, W] x, int64[4] s) => (y) <float[1, 2, 1, 1] w = {{1, 2}}>
                {{ r = Resize <mode = "{mode}"> (x, , , s)  y = Conv (r, w) }}""",
            [(floats(1, 2, 5, 7), ints(1, 2, h, w)) for h, w in [(10, 14), (3, 4), (5, 7), (1, 9)]],
        )
        for mode in ("nearest", "linear", "cubic")
    },
    "a resize by scales that are an input": (
        "(float[N, C, H, W] x, float[4] s) => (y) { y = Resize (x, , s) }",
        [(floats(1, 2, 5, 7), np.float32(s)) for s in ([1, 1, 2, 0.6], [2, 0.5, 1, 1.5])],
    ),
    "a resize to 64 on the longer side": (
        """(float[N, C, H, W] x) => (y) <float[1] side = {64}, float[2] ones = {1, 1}> {
            hw = Shape <start = 2> (x)  most = ReduceMax (hw)  longer = Cast <to = 1> (most)
            k = Div (side, longer)  s = Concat <axis = 0> (ones, k, k)
            y = Resize <mode = "linear"> (x, , s) }""",
        PICTURES,
    ),
    "a crop that is an input": (
        f"""(float[1, 2, H, W] x, float[4] roi) => (y) {{ {constants(s=[3, 4])}
            y = Resize <axes = [2, 3], coordinate_transformation_mode = "tf_crop_and_resize">
                (x, roi, , s) }}""",
        [(floats(1, 2, 5, 7), np.float32(roi)) for roi in ([0, 0, 1, 1], [0.2, 0.1, 0.9, 1.3])],
    ),
    **{
        f"{node.partition(' ')[0]} by an input": (
            f"(float[R, C] x, int64[{len(lists[0])}] s) => (y) {{ {constants(zero=[0, 0])}  y = {node} }}",
            [(floats(2, 3), ints(*s)) for s in lists],
        )
        for node, lists in {
            "Reshape (x, s)": [(3, 2), (-1, 1), (0, -1)],
            "Expand (x, s)": [(2, 2, 3), (4, 1, 1), (1, 1, 3)],
            "Tile (x, s)": [(1, 2), (3, 1), (0, 2)],
            "Pad (x, s)": [(1, 0, 2, 1), (0, -1, 0, 0)],
            "Slice (x, zero, s)": [(1, 2), (9, -1), (0, 0)],
            "ConstantOfShape (s)": [(1, 2), (0, 3), (4, 4)],
        }.items()
    },
    "a split by an input": (
        "(float[N] x, int64[2] s) => (a, b) { a, b = Split (x, s) }",
        [(floats(5), ints(*s)) for s in [(2, 3), (0, 5)]],
    ),
    "a slice whose step is an input": (
        "(float[N] x, int64[1] a, int64[1] b, int64[1] s) => (y) { y = Slice (x, a, b, , s) }",
        [(floats(9), *map(ints, s)) for s in [(0, 99, 2), (-1, -99, -4), (7, 2, 1), (-99, 5, 3), (8, 1, -1)]],
    ),
    "a flag between branches of different shapes": (
        """(float[N] x, bool[1] flag) => (y) { y = If (flag) <
            then_branch = t () => (a) { a = Concat <axis = 0> (x, x) },
            else_branch = e () => (b) { b = Neg (x) }> }""",
        [(floats(3), np.array([flag])) for flag in (True, False)],
    ),
    "a flag between branches of different ranks": (
        """(float[N] x, bool flag) => (y) { y = If (flag) <
            then_branch = t () => (a) { a = ReduceSum <keepdims = 0> (x) },
            else_branch = e () => (b) { b = Neg (x) }> }""",
        [(floats(3), np.array(flag)) for flag in (True, False)],
    ),
    "rows stacked by a loop": (collected("item = Gather (x, i)", "axis = 1, new_axis = 1"), TRIPS),
    "ever more rows joined by a loop": (collected("item = Slice (x, zero, end, zero)", "axis = 0"), TRIPS),
    "ever more columns joined by a loop": (collected("item = Slice (x, zero, end, one)", "axis = -1"), TRIPS),
    "positions that are an input": (
        """(float[R, C] x, int64 i) => (y, z, n) { t = Transpose (x)  d = Concat <axis = 0> (x, x)
            s = SequenceConstruct (x, t)  more = SequenceInsert (s, d, i)  y = SequenceAt (more, i)
            less = SequenceErase (more, i)  z = SequenceAt (less, i)  n = SequenceLength (less) }""",
        [(floats(3, 2), np.int64(i)) for i in (0, 1, -1, -2)],
    ),
    **{
        f"a free length in parts: {node}": (
            f"""(float[R, C] x, int64[K] cuts) => (y, z, n) {{ {constants(two=2, last=-1)}
                s = SplitToSequence {node}  y = SequenceAt (s, last)  z = ConcatFromSequence <axis = -1> (s)
                n = SequenceLength (s) }}""",
            [(floats(3, 5), ints(1, 0, 4)), (floats(2, 1), ints(1))],
        )
        for node in ("<keepdims = 0> (x)", "<axis = 1> (x)", "<axis = 1> (x, two)", "<axis = 1> (x, cuts)")
    },
    "a sequence through a branch": (
        """(float[R, C] x, bool flag) => (y) { none = SequenceEmpty ()
            s = If (flag) <then_branch = t () => (seq(float) a) { a = SequenceConstruct (x, x) },
                           else_branch = e () => (seq(float) b) { b = Identity (none) }>
            more = SequenceInsert (s, x)  y = ConcatFromSequence <axis = 1> (more) }""",
        [(floats(3, 2), np.array(flag)) for flag in (True, False)],
    ),
    "repeat_interleave as PyTorch exports it": (
        f"""(float[N, 2] x, int64[M] counts) => (y) {{ {constants(one=[1], rows=[-1, 2])}  n = Shape (counts)
            ones = ConstantOfShape <value = int64[1] {{1}}> (n)  none = SequenceEmpty ()
            times = SplitToSequence (counts, ones)  parts = SplitToSequence (x, ones)
            all = Loop (n, , none) <body = b (int64 i, bool go, old) => (bool on, new) {{
                on = Identity (go)  k = SequenceAt (times, i)  row = SequenceAt (parts, i)
                shape = Concat <axis = 0> (one, k, one)  tall = Unsqueeze (row, one)  e = Expand (tall, shape)
                item = Reshape (e, rows)  new = SequenceInsert (old, item) }}>
            y = ConcatFromSequence <axis = 0> (all) }}""",
        [(floats(len(counts), 2), ints(*counts)) for counts in [(1, 0, 2), (3,), (0, 0)]],
    ),
    "a loop that reads the squeezed hits": (
        f"""(float[N] x) => (y) {{ {FOUND} {constants(two=2)}  s = Squeeze (at)
            y = Loop (two, , s) <body = b (int64 i, bool go, a) => (bool on, c) {{
                on = Identity (go)  c = Add (a, s) }}> }}""",
        HITS,
    ),
    "a length of 1 in an einsum": (
        '(float[N] a, float[M] b) => (y) { y = Einsum <equation = "i,i->i"> (a, b) }',
        PAIRS[:4],
    ),
    "suppression whose limit and thresholds are inputs": (
        """(float[2, N, 4] boxes, float[2, 2, N] scores, int64[1] most, float[1] iou, float[1] least)
            => (y) { y = NonMaxSuppression (boxes, scores, most, iou, least) }""",
        [
            (floats(2, 9, 4), floats(2, 2, 9), ints(k), np.float32([iou]), np.float32([least]))
            for k, iou, least in [(0, 0.3, 1), (-1, 0.3, 0), (1, 1, 0.5), (2, 0, 0), (2**63 - 1, 0.1, -9)]
        ],
    ),
    "mel weights for a free length": (
        """(float[N] x) => (y) <int64 bins = {4}, int64 rate = {8000}, float low = {0}, float high = {4000}>
            { n = Size (x)  y = MelWeightMatrix (bins, n, rate, low, high) }""",
        [(floats(16),), (floats(32),)],
    ),
    "a map over a sequence": (
        """(float[R, C] x) => (y) { s = SplitToSequence (x)
            t = SequenceMap (s) <body = b (float[1, C] a) => (float[1, C] c) { c = Neg (a) }>
            y = ConcatFromSequence <axis = 0> (t) }""",
        [(floats(3, 2),), (floats(1, 4),)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_one_compilation_serves_every_run(case, builds):
    text, runs = CASES[case]
    proto = parse(f"g {text}")
    with loaded(proto) as model:
        assert [port.name for port in model.outputs] == [y.name for y in proto.graph.output]
        for arrays in runs:
            feeds = {port.name: np.asarray(x) for port, x in zip(model.inputs, arrays, strict=True)}
            assert_same(model.run(feeds), onnx_runtime(proto, feeds), atol=1e-5)
    assert builds == [{}]


REFUSED = {
    "two hits against three elements": ("one hit broadcasts", [np.float32([1, 2, -3])], "broadcast"),
    "a position past the end": (
        "positions that are an input",
        [floats(3, 2), np.int64(3)],
        "leaves|negative",
    ),
    "a step of 0": ("a slice whose step is an input", [floats(3), *map(ints, (0, 3, 0))], "step"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_sizes_that_do_not_fit_are_refused(name):
    case, arrays, message = REFUSED[name]
    with loaded(parse(f"g {CASES[case][0]}")) as model, pytest.raises(InputError, match=message):
        model(*arrays)


def test_items_that_differ_cannot_be_stacked():
    text = collected("item = Slice (x, zero, end, zero)", "axis = 0, new_axis = 1")
    with loaded(parse(f"g {text}")) as model, pytest.raises(InputError, match="differ on axis 0"):
        model(floats(3, 2), 2)


VARIANTS = {
    "an axis": (
        "(float[R, C] x, int64[1] s) => (float[A, B] y) { y = ReduceSum (x, s) }",
        [[0], [1]],
        "ReduceSum",
    ),
    "a rank": ("(float[R, C] x, int64[K] s) => (float[] y) { y = Reshape (x, s) }", [[6], [1, 6]], "Reshape"),
    "the taps of a filter": (
        "(float[R, C] x, int64[3] s) => (float[] y) { w = Reshape (x, s)  y = Conv (w, w) }",
        [[1, 2, 3], [1, 1, 6]],
        "Conv",
    ),
}


@pytest.mark.parametrize("case", VARIANTS)
def test_each_variant_is_logged_once_with_its_cause(case, caplog):
    text, values, op = VARIANTS[case]
    with loaded(proto := parse(f"g {text}")) as model:
        for s in values * 2:
            feeds = dict(x=floats(2, 3), s=ints(*s))
            assert_same(model.run(feeds), onnx_runtime(proto, feeds))
    for (logger, level, message), s in zip(caplog.record_tuples, values, strict=True):
        assert (logger, level) == ("oarlock", logging.WARNING)
        assert f"{op} needs s = {s}" in message


def test_a_level_of_a_pyramid_keeps_its_epilogue_and_broadcasts_in_a_variant(builds, caplog):
    proto = parse("""g (float[N, 1, 2, W] x) => (y) <float[1, 1, 1, 1] w = {3}, float[4] s = {1, 1, 1, 2}> {
        fine = Conv (x, w)  coarse = Conv <strides = [1, 2]> (x, w)  up = Resize (coarse, , s)
        sum = Add (fine, up)  y = ReduceMean (sum) }""")
    assert "expand" not in {node.op.name for node in translate(proto).nodes}
    with loaded(proto) as model:
        for feeds in ({"x": floats(n, 1, 2, w)} for n, w in [(1, 4), (1, 1), (3, 1)]):
            assert_same(model.run(feeds), onnx_runtime(proto, feeds))
    assert builds == [{}, {"x": (None, None, None, 1)}]
    (message,) = caplog.messages
    assert "do not broadcast on axis 3" in message
