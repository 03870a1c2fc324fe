"""Small graphs against ONNX Runtime, each compiled once and run on several inputs."""

import numpy as np
import pytest

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.onnx import translate
from tests.onnx_frontend.harness import assert_same, compiled, interpreted, loaded, onnx_runtime, parse


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int64)


CONTROL_FLOW = {
    "branches of different shapes capture outer values": (
        """g (float[n] x) => (float[m] y) {
            zero = Constant <value = float {0}> ()
            total = ReduceSum <keepdims = 0> (x)
            positive = Greater (total, zero)
            y = If (positive) <
                then_branch = a () => (float[m] twice) { twice = Concat <axis = 0> (x, x) },
                else_branch = b () => (float[m] less) { less = Sub (x, total) }>
        }""",
        [[abs(floats(3))], [-abs(floats(5))]],
    ),
    "a branch's size comes from its data": (
        """g (float[n] x, float t) => (float[m] y) {
            zero = Constant <value = float {0}> ()
            filters = Greater (t, zero)
            y = If (filters) <
                then_branch = a () => (float[m] kept) { large = Greater (x, t)  kept = Compress (x, large) },
                else_branch = b () => (float[m] same) { same = Identity (x) }>
        }""",
        [[floats(9), np.array(t, np.float32)] for t in (0.1, -1, 50)],
    ),
    "a flag that is an input picks a graph": (
        """g (bool flag, float[n] x) => (float[n] y) {
            y = If (flag) <
                then_branch = a () => (float[n] p) { p = Exp (x) },
                else_branch = b () => (float[n] q) { q = Neg (x) }>
        }""",
        [[np.array(flag), floats(4)] for flag in (True, False)],
    ),
    "a loop's state grows, and it emits a row a trip": (
        """g (int64 trips, float[n] x) => (float[m] y, float[t, n] rows) {
            go = Constant <value = bool {1}> ()
            y, rows = Loop (trips, go, x) <body =
            b (int64 i, bool c, float[m] s) => (bool d, float[k] u, float[n] r) {
                d = Identity (c)
                f = Cast <to = 1> (i)
                r = Mul (x, f)
                u = Concat <axis = 0> (s, r)
            }>
        }""",
        [[np.array(3), floats(2)], [np.array(1), floats(5)]],
    ),
    "a loop stops by its own condition, with a branch inside": (
        """g (int64 start) => (int64 last, int64[t] collatz) {
            one = Constant <value = int64 {1}> ()
            two = Constant <value = int64 {2}> ()
            go = Greater (start, one)
            last, collatz = Loop ("", go, start) <body =
            b (int64 i, bool c, int64 n) => (bool d, int64 m, int64 e) {
                rest = Mod (n, two)
                odd = Equal (rest, one)
                m = If (odd) <
                    then_branch = a () => (int64 p) {
                        three = Add (two, one)  t = Mul (n, three)  p = Add (t, one)
                    },
                    else_branch = b () => (int64 q) { q = Div (n, two) }>
                d = Greater (m, one)
                e = Identity (n)
            }>
        }""",
        [[np.array(n)] for n in (6, 27, 1)],
    ),
    "a scan runs backwards along another axis": (
        """g (float[n] s, float[n, t] x) => (float[n] total, float[n, t] sums) {
            total, sums = Scan <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [1],
                body = b (float[n] a, float[n] row) => (float[n] c, float[n] d) {
                    c = Add (a, row)  d = Identity (c)
                }> (s, x)
        }""",
        [[floats(2), floats(2, 4)], [floats(3), floats(3, 1)]],
    ),
}

SIZES = {
    "one name for two lengths": (
        "g (float[n] a, float[n] b) => (float[m] y) { y = Concat <axis = 0> (a, b) }",
        [[floats(2), floats(5)]],
    ),
    "expand broadcasts both ways": (
        "g (float[a, b] x, float[c, d] like) => (float[e, f] y) { s = Shape (like)  y = Expand (x, s) }",
        [[floats(*a), floats(*b)] for a, b in [((2, 3), (2, 3)), ((1, 3), (4, 1)), ((1, 1), (0, 2))]],
    ),
    "a shape is an input": (
        "g (float[n, 6] x, int64[2] s) => (float[a, b] y) { y = Reshape (x, s) }",
        [[floats(2, 6), ints(3, -1)], [floats(4, 6), ints(0, 6)]],
    ),
    "0 and -1 come from data": (
        """g (float[n, 6] x, int64[1] a, int64[1] b) => (float[p, q] y) {
            s = Concat <axis = 0> (a, b)
            y = Reshape (x, s)
        }""",
        [[floats(2, 6), ints(a), ints(b)] for a, b in [(3, 4), (-1, 4), (0, -1), (12, -1)]],
    ),
    "a slice's bounds come from data": (
        "g (float[n] x, int64[1] a, int64[1] b) => (float[m] y) { y = Slice (x, a, b) }",
        [[floats(7), ints(a), ints(b)] for a, b in [(1, 4), (-3, 2**63 - 1), (5, 2), (-(2**63), -1)]],
    ),
    "a sequence of fixed length": (
        """g (float[n, 5] x) => (float[n, m] y) {
            two = Constant <value = int64 {2}> ()
            parts = SplitToSequence <axis = 1> (x, two)
            last = SequenceAt (parts, two)
            more = SequenceInsert (parts, last)
            y = ConcatFromSequence <axis = 1> (more)
        }""",
        [[floats(3, 5)]],
    ),
    "an empty sequence": (
        "g (float[0, 2] x) => (int64 y) { parts = SplitToSequence (x)  y = SequenceLength (parts) }",
        [[floats(0, 2)]],
    ),
    "a window is longer than what the data leaves": (
        """g (float[1, 1, n] x, bool[n] keep) => (float[1, 1, m] y) {
            kept = Compress <axis = 2> (x, keep)
            y = MaxPool <kernel_shape = [3], strides = [3]> (kept)
        }""",
        [[floats(1, 1, 8), np.arange(8) < count] for count in (1, 2, 3, 7)],
    ),
    "a squeeze exported as an If": (
        """g (float[n, m] x) => (float[] y) {
            one = Constant <value = int64[1] {1}> ()
            m = Shape <start = 1> (x)
            is_one = Equal (m, one)
            y = If (is_one) <
                then_branch = a () => (float[n] p) { p = Squeeze (x, one) },
                else_branch = b () => (float[n, m] q) { q = Identity (x) }>
        }""",
        [[floats(3, 1)], [floats(3, 2)]],
    ),
    "a squeeze without axes": (
        "g (float[n, 1, m] x) => (float[] y) { y = Squeeze (x) }",
        [[floats(2, 1, 3)], [floats(1, 1, 3)]],
    ),
    "nodes out of order": ("g (float[n] x) => (float[n] y) { y = Exp (t)  t = Neg (x) }", [[floats(3)]]),
}
GRAPHS = CONTROL_FLOW | SIZES


@pytest.mark.parametrize("name", GRAPHS)
def test_graph_matches_onnx_runtime(name):
    text, runs = GRAPHS[name]
    proto = parse(text)
    with loaded(proto) as model:
        for arrays in runs:
            feeds = {info.name: array for info, array in zip(proto.graph.input, arrays, strict=True)}
            assert_same(model.run(feeds), onnx_runtime(proto, feeds))


def test_local_functions_take_attributes_and_defaults():
    model = parse(
        """g (float[n] x) => (float[n] y) { t = local.Outer <slope = 0.5> (x)  y = local.Outer (t) }
        <domain: "local", opset_import: ["" : 21, "local" : 1]>
        Outer <slope: float = 0.25> (a) => (b) { b = local.Inner <k: float = @slope> (a) }
        <domain: "local", opset_import: ["" : 21]>
        Inner <k> (a) => (b) { b = LeakyRelu <alpha: float = @k> (a) }""",
        domains=["local"],
    )
    assert_same(interpreted(model, {"x": np.float32([-8, 3])}), [np.float32([-1, 3])])


def test_axes_that_change_in_a_loop_are_refused():
    model = parse(
        """g (int64 trips, float[2, 2] x) => (float[2, 2] y) {
            y = Loop (trips, "", x) <body =
            b (int64 i, bool c, float[2, 2] s) => (bool d, float[2, 2] u) {
                d = Identity (c)
                u = CumSum (s, i)
            }>
        }"""
    )
    with pytest.raises(Unsupported, match="must be constant"):
        translate(model)


def test_namesakes_that_must_be_equal_share_a_symbol():
    graph = translate(parse("g (float[n] a, float[n] b, float[k] c) => (float[n] y) { y = Sum (a, b, c) }"))
    a, b, c = (x.shape for x in graph.inputs)
    assert a == b != c


FLOAT_SHAPES = {  # from the float sizes `f`, to the operands of Resize
    "sizes rounded from floats": """
        g = Mul (f, factors)  r = Floor (g)  sizes = Cast <to = 7> (r)
        y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
            (x, "", "", sizes)""",
    "scales as quotients": 'g = Mul (f, factors)  scales = Div (g, f)  y = Resize (x, "", scales)',
    "constant scales": 'y = Resize (x, "", factors)',
}


@pytest.mark.parametrize("name", FLOAT_SHAPES)
def test_upsampling_by_whole_factors_is_one_repeat(name):
    graph = translate(
        parse(
            f"""g (float[h, w] x) => (float[a, b] y) {{
                factors = Constant <value = float[2] {{2, 3}}> ()
                s = Shape (x)  f = Cast <to = 1> (s)  {FLOAT_SHAPES[name]}
            }}"""
        )
    )
    assert [node.op for node in graph.nodes[1:]] == [ops.Repeat((2, 3))]


def test_random_numbers_have_their_distribution_and_differ_between_runs():
    proto = parse(
        """g (float[n] x) => (float[n] a, float[n] b, float[n] u) {
            a = RandomNormalLike <mean = 1.0, scale = 2.0> (x)
            b = RandomNormalLike <mean = 1.0, scale = 2.0> (x)
            u = RandomUniformLike <low = 2.0, high = 3.0> (x)
        }"""
    )
    with loaded(proto) as model:
        (a, b, u), again = (model(np.zeros(100_000, np.float32)) for _ in range(2))
    # Each bound is over seven standard errors wide.
    assert (a.mean(), a.std(), np.corrcoef(a, b)[0, 1]) == pytest.approx((1, 2, 0), abs=0.05)
    assert (u.min(), u.mean(), u.max()) == pytest.approx((2, 2.5, 3), abs=0.01)
    assert not np.array_equal(a, again[0])


SEEDED = {
    "alone": "y = RandomUniformLike <seed = 5.0> (x)",
    "in a loop": """n = Constant <value_int = 3> ()
        y = Loop (n, "") <body = b (int64 i, bool c) => (bool d, float[4] r) {
            d = Identity (c)  r = RandomNormal <seed = 5.0, shape = [4]> () }>""",
    "in a scan": """y = Scan (x) <num_scan_inputs = 1, body = b (float[4] row) => (float[4] r) {
        r = RandomNormalLike <seed = 5.0> (row) }>""",
}


@pytest.mark.parametrize("name", SEEDED)
def test_seeded_numbers_go_on_and_start_again_with_each_load(name):
    def draws():
        with loaded(parse(f"g (float[3, 4] x) => (float[3, 4] y) {{ {SEEDED[name]} }}")) as model:
            return np.stack([model(np.zeros((3, 4), np.float32)) for _ in range(3)])

    first = draws()
    assert np.unique(first).size == first.size
    np.testing.assert_array_equal(draws(), first)


def test_multinomial_draws_each_class_by_its_probability():
    probabilities = np.float32([[0.2, 0.5, 0.3], [0.9, 1e-30, 0.1]])
    proto = parse(
        "g (float[2, n] x) => (int32[2, k] y) { y = Multinomial <sample_size = 20000, seed = 1.0> (x) }"
    )
    (y,) = interpreted(proto, {"x": np.log(probabilities) + 500})
    np.testing.assert_allclose([np.bincount(row) / row.size for row in y], probabilities, atol=0.02)


def test_dropout_in_training_keeps_its_share_and_scales_it():
    proto = parse(
        "g (float[n] x, float r, bool t) => (float[n] y, bool[n] m) { y, m = Dropout <seed = 1> (x, r, t) }"
    )
    y, mask = interpreted(proto, dict(x=np.ones(20000, np.float32), r=np.float32(0.75), t=np.array(True)))
    np.testing.assert_array_equal(y, 4 * mask)
    assert mask.mean() == pytest.approx(0.25, abs=0.02)


def test_the_first_scan_stops_each_entry_at_its_own_length():
    text = """g (int64[b] lengths, float[b, 2] start, float[b, t, 2] x)
        => (float[b, 2] last, float[b, t, 2] y) {
        last, y = Scan (lengths, start, x) <num_scan_inputs = 1, directions = [1], body =
            step (float[2] s, float[2] row) => (float[2] next, float[2] e) {
                next = Add (s, row)  e = Neg (next) }>
    }"""
    x = np.arange(16, dtype=np.float32).reshape(2, 4, 2)
    feeds = dict(lengths=np.int64([2, 4]), start=x[:, 1].copy(), x=x)
    assert_same(compiled(parse(text, 8), feeds), onnx_runtime(parse(text, 8), feeds))
