"""Sizes, branches and loops run natively, and give what the interpreter gives."""

import signal
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock
from oarlock import ops
from oarlock.errors import InputError
from oarlock.ir import Symbol, interpret, sizes
from oarlock.program import Loop
from oarlock.program.forks import Fork, with_forks
from tests.runtime.models import graph_of

FORMULAS = [
    lambda a, b: a * b - 3 * a + 7,
    lambda a, b: a // b + a % 5,
    lambda a, b: sizes.maximum(a - b, -4) * sizes.minimum(a // -3, b),
    lambda a, b: sizes.minimum(a + (2**63 - 1), 1000) + sizes.maximum(b - 2**64, -1000),
    lambda a, b: sizes.clamp(a * a * b, -(2**40), 2**40),
]


@pytest.fixture(scope="module")
def calculator():
    return oarlock.compile(
        graph_of(lambda x: [ops.size_tensor(f(*ops.sizes_of(x))) for f in FORMULAS], x=("int64", [2]))
    )


@settings(max_examples=200)
@given(
    st.integers(-50, 50) | st.integers(-(2**30), 2**30), st.integers(-50, 50) | st.integers(-(2**30), 2**30)
)
def test_the_arithmetic_of_sizes_is_pythons_whatever_its_terms_come_to(calculator, a, b):
    known = {(x := Symbol.unbounded("a")): a, (y := Symbol.unbounded("b")): b}
    assert calculator([a, b]) == [sizes.value_at(f(x, y), known) for f in FORMULAS]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64"])
def test_sizes_are_read_from_any_integers(dtype):
    model = oarlock.compile(graph_of(lambda x: ops.size_tensor(ops.sizes_of(ops.flip(x, 0))), x=(dtype, [2])))
    ends = [np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**62)]
    assert model(np.array(ends, dtype)).tolist() == ends[::-1]


def counted(n, body, *state):
    """body(i, *state) -> (*state, *emitted), n times."""

    def step(i, *before):
        return [i + 1 < n, i + 1, *body(i, *before)]

    start = ops.constant(0, "int64")
    return ops.loop(start < n, step, [start, *state])[1:]


def as_float(i):
    return ops.cast(i, "float32")


def row_of(x, i):
    return ops.narrow(x, 0, 0, 1) + as_float(i)


def put(x, i, row):
    return ops.scatter(x, ops.reshape(i % 2, [1]), row)


def hits(x, i):
    return ops.compress(x, ops.reduce_max(x, [1, 2]) > as_float(i) - 2)


def branch(i, a, b):
    return ops.if_else(ops.equal(i % 3, 0), lambda: [a], lambda: [b])[0]


LOOPS = {  # of n and x[rows, 2, 3]
    "a state": lambda n, x: counted(n, lambda i, y: [y * 2 + as_float(i)], x),
    "states that trade places": lambda n, x: counted(n, lambda i, a, b: [b, a + b], x, x * 2),
    "a state that stays": lambda n, x: counted(n, lambda i, a, b: [a, a + b, a], x, x),
    "emitted rows": lambda n, x: counted(n, lambda i, y: [y + 1, y, row_of(y, i), i], x),
    "a strided operand": lambda n, x: counted(n, lambda i, y: [y + ops.flip(x, 2)], ops.flip(x, 1)),
    "appends": lambda n, x: counted(n, lambda i, y: [ops.concat([y, row_of(y, i)], 0)], x),
    "appends to nothing": lambda n, x: counted(
        n, lambda i, y: [ops.concat([y, x, -x], 0)], ops.narrow(x, 0, 0, 0)
    ),
    "appends along the middle": lambda n, x: counted(
        n, lambda i, y: [ops.concat([y, x + as_float(i)], 1)], x
    ),
    "appends along the end": lambda n, x: counted(
        n, lambda i, y: [ops.concat([y, ops.reduce_max(y, 2, keepdims=True) + 1], 2)], x
    ),
    "appends what the data decide": lambda n, x: counted(
        n, lambda i, y: [ops.concat([y, x, hits(x, i)], 0)], x
    ),
    "reads a cache before and after": lambda n, x: counted(
        n,
        lambda i, y: [
            (z := ops.concat([y, x], 1)),
            ops.reduce_sum(z, 1) - ops.reduce_max(y @ np.ones((3, 3), "f"), 1),
        ],
        x,
    ),
    "prepends": lambda n, x: counted(n, lambda i, y: [ops.concat([row_of(y, i), y], 0)], x),
    "shrinks": lambda n, x: counted(n, lambda i, y: [hits(y, i)], x),
    "scatters": lambda n, x: counted(n, lambda i, y: [put(put(y, i, row_of(x, i)), i + 1, -row_of(x, i))], x),
    "scatters its own row": lambda n, x: counted(n, lambda i, y: [put(y, i, ops.narrow(y, 0, 1, 1))], x),
    "reads what it has overwritten": lambda n, x: counted(
        n, lambda i, y: [(z := put(y, i, row_of(x, i))), z - y], x
    ),
    "scatters into another state": lambda n, x: counted(
        n, lambda i, a, b: [b, put(a, i, row_of(x, i))], x, -x
    ),
    "scatters into an operand": lambda n, x: counted(n, lambda i, y: [y + put(x, i, row_of(y, i))], x),
    "a branch inside": lambda n, x: counted(n, lambda i, y: [branch(i, ops.concat([y, x], 0), y + 1)], x),
    "nested": lambda n, x: counted(
        n,
        lambda i, y: [
            ops.concat([y, *counted(i % 3, lambda j, z: [ops.concat([z, row_of(y, j)], 0)], x)], 0)
        ],
        x,
    ),
    "one after another": lambda n, x: counted(
        n, lambda i, y: [put(y, i, row_of(x, i))], *counted(n, lambda i, y: [ops.concat([y, x], 0)], x)
    ),
}


def loop_graph(name):
    return graph_of(LOOPS[name], n=("int64", []), x=[None, 2, 3])


@pytest.mark.parametrize("guard_pages", ["", "after"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_matches_the_interpreter(name, guard_pages, monkeypatch, rng):
    monkeypatch.setenv("OARLOCK_GUARD_PAGES", guard_pages)
    graph = loop_graph(name)
    model = oarlock.compile(graph)
    for trips, rows in (3, 2), (0, 3), (1, 2), (20, 5), (20, 5), (7, 3000), (2, 2):
        arrays = [np.int64(trips), rng.integers(-3, 4, (rows, 2, 3)).astype("f")]
        given = [x.copy() for x in arrays]
        for y, expected in zip(model.run(given), interpret(graph, arrays), strict=True):
            expected = expected if expected.size else expected.reshape(y.shape)  # it knows no row's length
            np.testing.assert_array_equal(y, expected, strict=True)
        np.testing.assert_array_equal(given[1], arrays[1])


IN_PLACE = ["appends", "appends along the middle", "appends along the end", "scatters", "a state that stays"]


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_trip_copies_no_state(name):
    (loop,) = (
        s
        for s in oarlock.compile(loop_graph(name))._variants.general.compiled.program.steps
        if isinstance(s, Loop)
    )
    assert loop.body.outputs[2].buffer is loop.body.inputs[1].buffer


def test_a_scatter_into_a_temporary_copies_nothing():
    model = oarlock.compile(graph_of(lambda x, i: put(-x, i, row_of(x, i)), x=[4, 3], i=("int64", [])))
    assert "copy" not in [timing.work.name for timing in model.profile([np.ones((4, 3), "f"), 1], runs=1)]
    assert model(np.ones((4, 3), "f"), 1)[:, 0].tolist() == [-1, 2, -1, -1]


def test_trips_that_emit_different_shapes_are_refused():
    model = oarlock.compile(
        graph_of(lambda n: counted(n, lambda i: [ops.iota(*ops.sizes_of(i // 2))]), n=("int64", []))
    )
    with pytest.raises(InputError, match="different shapes"):
        model(3)
    assert model(2).shape == (2, 0)


def test_the_step_that_fails_is_named_though_the_state_has_moved_on():
    def body(i, y):
        return [ops.scatter(y, ops.reshape(i, [1]), ops.constant([1.0], "float32"), combine="add")]

    model = oarlock.compile(graph_of(lambda n, x: counted(n, body, x), n=("int64", []), x=[4]))
    with pytest.raises(InputError, match="out of range in scatter"):
        model(2**60, np.zeros(4, "f"))
    assert model(2, np.zeros(4, "f")).tolist() == [1, 1, 0, 0]


def test_python_does_as_much_for_many_trips_as_for_few():
    model, x = oarlock.compile(loop_graph("a branch inside")), np.zeros((1, 2, 3), "f")

    def calls(trips):
        events = []
        sys.setprofile(lambda *event: events.append(event[1]))
        try:
            model(trips, x)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(900) == calls(9)


def test_a_profile_sees_inside_loops_and_branches():
    def body(i, y):
        return ops.if_else(i < 2, lambda: [ops.sin(y)], lambda: [ops.cos(y)])

    model = oarlock.compile(graph_of(lambda n, x: counted(n, body, x), n=("int64", []), x=[None]))
    calls = {timing.work.name: timing.calls for timing in model.profile([7, np.ones(9, "f")], runs=2)}
    assert (calls["sin"], calls["cos"]) == (2, 5)
    assert "cos" not in [timing.work.name for timing in model.profile([2, np.ones(9, "f")], runs=1)]


def decayed(x, reverse=False):
    return ops.fold(
        lambda h, row: [h := ops.maximum(h, row) - 1, h], [ops.full(x.shape[1:], 0, "float32")], [x], reverse
    )[1]


def mixed(x, seed):
    """A product of three columns of x, in whole numbers."""
    weights = np.random.default_rng(seed).integers(-2, 3, (3, 48)).astype("f")
    return ops.narrow(x, 1, 0, 3) @ ops.constant(weights)


PAIRS = {  # of x[time, width]; and the steps in each fork
    "a product for each": (lambda x: [decayed(mixed(x, 0)), decayed(mixed(x, 1), True)], [2, 2]),
    "one product feeds the other": (lambda x: [decayed(y := mixed(x, 0)), decayed(mixed(y, 1))], []),
    "a reshaped result": (lambda x: ops.expand_dims(decayed(x), 1), []),
    "two directions": (lambda x: ops.concat([decayed(x * 2), decayed(x + 1, True)], 1), [2]),
    "one operand": (lambda x: [decayed(x), decayed(x, True)], [2]),
    "three": (lambda x: [decayed(x * factor) for factor in (2, 3, 4)], [3]),
    "two layers": (lambda x: [decayed(y := decayed(x) + decayed(x, True)), decayed(y, True)], [2, 2]),
    "one feeds the other": (lambda x: decayed(decayed(x) * 2, True), []),
    "different lengths": (lambda x: [decayed(x), decayed(ops.concat([x, x], 0))], []),
}


@pytest.mark.parametrize("name", PAIRS)
def test_independent_loops_run_side_by_side(name, rng):
    function, counts = PAIRS[name]
    graph = graph_of(function, x=[None, None])
    model = oarlock.compile(graph, threads=2)
    steps = with_forks(model._variants.general.compiled.program.steps)
    assert [len(step.steps) for step in steps if isinstance(step, Fork)] == counts
    for shape in (2, 3), (400, 40), (1, 5), (3, 300_000), (400, 41):
        x = rng.integers(-9, 9, shape).astype("f")
        expected = interpret(graph, [x])
        for _ in range(5):
            for y, z in zip(model.run([x]), expected, strict=True):
                np.testing.assert_array_equal(y, z, strict=True)


@pytest.mark.parametrize("bad", [0, 1])
def test_the_loop_of_a_fork_that_fails_is_named(bad):
    def both(x, a, b):
        first = ops.fold(lambda i: [ops.take(x, i)], [], [a])
        return [
            *first,
            *ops.fold(lambda i: [ops.scatter(x, ops.reshape(i, [1]), ops.narrow(x, 0, 0, 1))], [], [b]),
        ]

    model = oarlock.compile(graph_of(both, x=[4], a=("int64", [5000]), b=("int64", [5000])), threads=2)
    indices = np.zeros((2, 5000), "int64")
    indices[bad, 4000] = 9
    with pytest.raises(InputError, match=f"out of range in {['gather', 'scatter'][bad]}"):
        model(np.ones(4, "f"), *indices)
    assert model(np.ones(4, "f"), *indices * 0)[0].sum() == 5000


def two_loops(n):
    """What they emit is empty, and says how many trips they take."""
    (trips,), start = ops.sizes_of(n), ops.constant(0, "int64")

    def summed(step):
        def body(i, y):
            return [i + 1 < n, i + 1, y + step * i, ops.full([0], 0, "float32")]

        return ops.loop(start < n, body, [start, start], trips)[1:]

    (a, first), (b, second) = summed(2), summed(3)
    return a + b + ops.cast(ops.reduce_sum(first + second, [0, 1]), "int64")


ENDLESS = {  # of n, which is huge
    "a fork": two_loops,
    "a loop": lambda n: counted(n, lambda i, y: [y + 1], ops.constant(0.0, "float32")),
    "one kernel": lambda n: ops.reduce_sum(ops.sin(as_float(ops.iota(*ops.sizes_of(n)))), 0),
}


@contextmanager
def alarm(seconds, handler):
    before = signal.signal(signal.SIGINT, handler)
    (timer := threading.Timer(seconds, signal.raise_signal, [signal.SIGINT])).start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_a_run_that_would_take_minutes_and_the_model_still_works(name, threads):
    model = oarlock.compile(graph_of(ENDLESS[name], n=("int64", [])), threads=threads)
    expected = model(1000)
    with pytest.raises(KeyboardInterrupt), alarm(0.05, signal.default_int_handler):
        model(2**36)
    assert model(1000) == expected


def test_a_signal_handler_that_returns_lets_the_run_go_on():
    model = oarlock.compile(graph_of(lambda n: counted(n, lambda i, y: [y + i], n), n=("int64", [])))
    heard = []
    with alarm(0.001, lambda *_: heard.append(model(3))):
        assert model(4_000_000) == 4_000_000 * 4_000_001 // 2
    assert heard == [6]
