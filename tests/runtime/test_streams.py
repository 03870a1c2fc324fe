"""Streams, against a caller who feeds each run's outputs back by hand."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import oarlock
from oarlock import ops
from oarlock.backends.cpu.isa import host_isas
from oarlock.errors import InputError
from oarlock.ir import Graph, Symbol, interpret, sizes
from tests.cuda.conftest import driver, simulator, whole_driver  # noqa: F401
from tests.onnx_frontend.harness import parse

EMBEDDINGS = np.random.default_rng(0).standard_normal((50, 2, 8), np.float32)


def decoder(grow=lambda past, new: ops.concat([past, new], 2), dtype="float32"):
    """Two layers of attention over embeddings. Each cache has a length of its own, as in exported files."""
    batch = Symbol("batch")
    ids = ops.parameter("ids", "int64", [batch, Symbol("tokens")])
    pasts = [ops.parameter(f"past.{i}", dtype, [batch, 2, Symbol("past"), 8]) for i in range(2)]
    x, presents = ops.swap_axes(ops.take(ops.constant(EMBEDDINGS.astype(dtype)), ids), 1, 2), []
    for past in pasts:
        presents.append(cache := grow(past, x * 0.5))
        x = ops.softmax(x @ ops.swap_axes(cache, 2, 3)) @ cache + x
    return Graph([pasts[0], ids, pasts[1]], [presents[1], x, presents[0]], ["present.1", "y", "present.0"])


class ByHand:
    def __init__(self, graph, batch):
        self.graph, self.pasts = graph, [np.zeros((batch, 2, 0, 8), np.float32)] * 2

    def __call__(self, ids):
        second, y, first = interpret(self.graph, [self.pasts[0], ids, self.pasts[1]])
        self.pasts = [first, second]
        return y


def agree(stream, by_hand, ids):
    np.testing.assert_allclose(stream(ids), by_hand(ids), atol=1e-5)
    for name, past in zip(["past.0", "past.1"], by_hand.pasts):
        np.testing.assert_allclose(stream.state[name], past, atol=1e-5)


def copied_bytes(timings):
    return sum(timing.work.traffic_bytes for timing in timings if "attention" not in timing.work.name)


def scattered(past, new):
    longer = ops.concat([past, ops.full(new.shape, 0, "float32")], 2)
    places = ops.positions(new.shape, 2) + ops.size_tensor(past.shape[2])
    return ops.Scatter((2,), "assign")(longer, new, places)


def window(past, new):
    longer = ops.concat([past, new], 2)
    start = sizes.maximum(longer.shape[2] - 10, 0)
    return ops.narrow(longer, 2, start, longer.shape[2] - start)


#: How a cache grows, and whether it can do so where it lies.
GROWTHS = {
    "appended": (lambda past, new: ops.concat([past, new], 2), True),
    "scattered into new room": (scattered, True),
    "prepended": (lambda past, new: ops.concat([new, past], 2), False),
    "a sliding window": (window, False),
}


@pytest.fixture(scope="module")
def model():
    return oarlock.compile(decoder())


@pytest.mark.parametrize("growth", GROWTHS)
def test_a_stream_is_a_model_whose_outputs_are_fed_back(growth, rng):
    grow, is_in_place = GROWTHS[growth]
    stream, by_hand = oarlock.compile(graph := decoder(grow)).stream(), ByHand(graph, 3)
    assert [port.name for port in (*stream.inputs, *stream.outputs)] == ["ids", "y"]
    for tokens in 5, 1, 0, 58, 1, 1, 100, 1:  # to the brim of the first buffers, and past it
        agree(stream, by_hand, rng.integers(0, 50, (3, tokens)))
    if is_in_place:
        timings = stream.profile([np.int64([[1]] * 3)], runs=1)
        assert copied_bytes(timings) < by_hand.pasts[0].nbytes / 4


@pytest.mark.parametrize("isa", host_isas(), ids=str)
def test_a_cache_of_float16_is_read_where_it_lies(isa, model, rng):
    narrow, wide = oarlock.compile(decoder(dtype="float16"), isa=isa).stream(), model.stream()
    for tokens in 150, 1:
        ids = rng.integers(0, 50, (1, tokens))
        np.testing.assert_allclose(narrow(ids), wide(ids), rtol=1e-2, atol=2e-2)
    assert copied_bytes(narrow.profile([ids], runs=1)) < narrow.state["past.0"].nbytes / 4


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_growing_cache_stays_inside_its_buffers(side, rng, monkeypatch):
    monkeypatch.setenv("OARLOCK_GUARD_PAGES", side)
    stream, by_hand = oarlock.compile(graph := decoder()).stream(), ByHand(graph, 2)
    for tokens in 1, 62, 1, 1:
        agree(stream, by_hand, rng.integers(0, 50, (2, tokens)))


def test_beams_are_reordered_repeated_and_dropped(model, rng):
    stream, by_hand = model.stream(), ByHand(decoder(), 1)
    agree(stream, by_hand, rng.integers(0, 50, (1, 4)))
    for rows in [0, 0, 0], [2, 0, 1], [1, 1, 0], [0, 1, 2], [2, 0]:
        stream.reorder(rows)
        by_hand.pasts = [past[rows] for past in by_hand.pasts]
        agree(stream, by_hand, rng.integers(0, 50, (len(rows), 1)))


def test_reset_starts_afresh_or_from_a_given_state(model, rng):
    stream, ids = model.stream(), rng.integers(0, 50, (1, 6))
    first = stream(ids)
    saved, second = stream.state, stream(ids)
    stream.reset(saved)
    saved["past.0"][...] = 0  # the stream has a copy
    np.testing.assert_array_equal(stream(ids), second)
    stream.reset()
    np.testing.assert_array_equal(stream(np.tile(ids, (2, 1)))[1:], first)


@pytest.mark.parametrize("clone", [copy.copy, lambda stream: pickle.loads(pickle.dumps(stream))])
def test_a_copy_goes_on_by_itself(clone, model):
    stream, by_hand = model.stream(), ByHand(decoder(), 1)
    agree(stream, by_hand, np.int64([[1, 2, 3]]))
    other, other_by_hand = clone(stream), copy.copy(by_hand)
    for token in 4, 5:
        agree(stream, by_hand, np.int64([[token]]))
        agree(other, other_by_hand, np.int64([[token + 10]]))


def test_streams_of_one_model_run_at_once(model):
    def generate(token):
        stream = model.stream()
        return [stream([[token + step % 7]]) for step in range(80)]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(generate, range(4))), list(map(generate, range(4))))


def test_a_failed_run_and_a_profile_do_not_advance_it(model):
    stream, by_hand = model.stream(), ByHand(decoder(), 1)
    agree(stream, by_hand, np.int64([[1, 2]]))
    with pytest.raises(InputError, match="out of range"):
        stream([[3, 50]])
    with pytest.raises(InputError, match=r"not \[2, 1\]: axis 0 must be 1"):
        stream([[3], [4]])
    with pytest.raises(InputError, match="its rank is 1"):
        stream([3])
    stream.profile({"ids": [[9]]}, runs=1)
    agree(stream, by_hand, np.int64([[4]]))


def test_a_recurrent_state_takes_its_batch_from_the_inputs():
    x = ops.parameter("x", "float32", [batch := Symbol("batch"), 3])
    state = ops.parameter("state", "float32", [2, Symbol("rows"), 3])
    total = ops.reshape(state, [2, batch, 3]) + x
    stream = oarlock.compile(Graph([x, state], [ops.reduce_sum(total, 0), total], ["y", "next"])).stream(
        {"next": "state"}
    )
    ones = np.float32([[1, 1, 1], [2, 2, 2]])
    np.testing.assert_array_equal(stream(ones), 2 * ones)
    stream.reorder([1, 0])
    np.testing.assert_array_equal(stream(ones), np.full((2, 3), 6))


MERGED = """
merged (float[batch, n] x, float[batch, m] sound, float[batch, past] past_own, float[batch, heard] past_cross,
        bool[1] use_cache_branch) => (y, present_own, present_cross) {
    y, present_own, present_cross = If (use_cache_branch) <
        then_branch = later () => (y1, own1, cross1) {
            own1 = Concat <axis = 1> (past_own, x)
            y1 = Concat <axis = 1> (own1, past_cross)
            cross1 = Constant <value = float[0, 1] {}> ()
        },
        else_branch = first () => (y0, own0, cross0) {
            own0 = Identity (x)
            cross0 = Neg (sound)
            y0 = Concat <axis = 1> (own0, cross0)
        }>
}"""


def test_a_merged_decoder_switches_branches_and_keeps_its_first_cache(tmp_path):
    onnx.save(parse(MERGED), tmp_path / "merged.onnx")
    stream = oarlock.load(tmp_path / "merged.onnx").stream()
    for _ in range(2):
        assert stream([[1, 2]], [[9]]).tolist() == [[1, 2, -9]]
        assert stream([[3]], [[0]]).tolist() == [[1, 2, 3, -9]]
        assert stream([[4]], [[0]]).tolist() == [[1, 2, 3, 4, -9]]
        stream.reset()


MISTAKES = {
    "no output 'past.0'": lambda model: model.stream({"past.0": "present.0"}),
    "no input 'past'": lambda model: model.stream({"present.0": "past"}),
    "two outputs": lambda model: model.stream({"present.0": "past.0", "present.1": "past.0"}),
    "cannot become": lambda model: model.stream({"y": "ids"}),
    "not known which outputs": lambda model: model.stream({}),
    "no state 'ids'": lambda model: model.stream().reset({"ids": [[1]]}),
    "must be float32": lambda model: model.stream().reset({"past.0": np.zeros((1, 2, 3, 8))}),
    "no input 'past.0'": lambda model: model.stream().run({"ids": [[1]], "past.0": 0}),
    "list of integers": lambda model: model.stream().reorder([0.5]),
    "has no rows": lambda model: [stream := model.stream(), stream([[1]]), stream.reorder([0, 1])],
    "as past is elsewhere": lambda model: [
        stream := model.stream(),
        stream.reset({"past.0": np.zeros((1, 2, 3, 8), np.float32)}),
        stream([[1]]),
    ],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message, model):
    with pytest.raises(InputError, match=message):
        MISTAKES[message](model)


def test_caches_that_a_model_returns_are_the_callers_to_keep(rng):
    new = ops.parameter("new", "float32", [Symbol("tokens"), 3])
    pasts = [ops.parameter(f"past.{i}", "float32", [Symbol("past"), 3]) for i in range(5)]
    outputs = [ops.concat([past, new + i]) for i, past in enumerate(pasts)]
    model, rows = oarlock.compile(Graph([new, *pasts], [*outputs, -new])), rng.random((9000, 3), np.float32)
    steps = [[rows[:0]] * 5]
    for start, end in itertools.pairwise([0, 0, 1, 2, 3, 8000, 8001, 8002]):
        *caches, negative = model(rows[start:end], *steps[-1])
        np.testing.assert_array_equal(negative, -rows[start:end])
        steps.append(caches)
        del steps[2:-2]  # so that memory comes back
        assert len({id(cache.base) for cache in caches}) == 1
        for step in steps:
            np.testing.assert_array_equal(step, [rows[: len(step[0])] + i for i in range(5)])


def test_a_stream_on_a_gpu(driver, rng):  # noqa: F811
    stream, by_hand = oarlock.compile(graph := decoder(), target="cuda").stream(), ByHand(graph, 1)
    for tokens in 3, 1:
        agree(stream, by_hand, rng.integers(0, 50, (1, tokens)))
