"""Inputs and outputs that are no plain tensors: open ranks, sequences, optionals and overridden constants."""

import logging
import pickle

import numpy as np
import pytest

from oarlock.errors import InputError
from tests.onnx_frontend.harness import assert_same, interpreted, loaded, onnx_runtime, parse


def ramp(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


YES, NO = np.array(True), np.array(False)

#: A model, and the feeds of several runs.
MODELS = {
    "no rank": (
        "g (float[] x, float[] z) => (float[] y) { s = Softmax (x)  y = Add (s, z) }",
        [dict(x=ramp(2, 3), z=ramp(3)), dict(x=ramp(4), z=ramp()), dict(x=ramp(5, 1), z=ramp(2))],
    ),
    "no rank, and axes that are fed": (
        "g (float[] x, int64[1] axes) => (float[] y) { y = ReduceSum (x, axes) }",
        [dict(x=ramp(2, 3), axes=np.int64([1])), dict(x=ramp(2, 3, 4), axes=np.int64([1]))],
    ),
    "a sequence in": (
        "g (seq(float[n, 2]) s) => (float[m, 2] y) { y = ConcatFromSequence <axis = 0> (s) }",
        [dict(s=[ramp(1, 2), ramp(3, 2)]), dict(s=[ramp(2, 2)]), dict(s=[ramp(1, 3), ramp(2, 3)])],
    ),
    "a sequence through": (
        "g (seq(float[n]) s, float[m] x) => (seq(float[k]) t, int64 n) "
        "{ t = SequenceInsert (s, x)  n = SequenceLength (t) }",
        [dict(s=[ramp(2), ramp(0), ramp(3)], x=ramp(4)), dict(s=[], x=ramp(1))],
    ),
    "a sequence of mixed ranks": (
        "g (seq(float[]) s, int64 i) => (float[] y, seq(float[]) t) "
        "{ a = SequenceAt (s, i)  y = Neg (a)  t = SequenceErase (s, i) }",
        [dict(s=[ramp(2, 3), ramp(), ramp(4)], i=np.array(i)) for i in (0, 1, -1)],
    ),
    "a sequence out": (
        "g (float[n, 3] x) => (seq(float[]) s, seq(float[]) t) "
        "{ s = SplitToSequence (x)  m = ReduceMax <keepdims = 0> (x)  t = SequenceConstruct (x, m) }",
        [dict(x=ramp(2, 3)), dict(x=ramp(5, 3))],
    ),
    "an optional in": (
        """g (float[n] x, optional(float[n]) bias) => (float[n] y) {
            has = OptionalHasElement (bias)
            y = If (has) <
                then_branch = a () => (float[n] p) { b = OptionalGetElement (bias)  p = Add (x, b) },
                else_branch = b () => (float[n] q) { q = Neg (x) }>
        }""",
        [dict(x=ramp(3), bias=ramp(3)), dict(x=ramp(3), bias=None), dict(x=ramp(2))],
    ),
    "an optional that a branch decides": (
        """g (float[n] x, bool c) => (optional(float[n]) o, float[n] y) {
            o = If (c) <
                then_branch = a () => (optional(float[n]) p) { e = Exp (x)  p = Optional (e) },
                else_branch = b () => (optional(float[n]) q) { q = Optional <type = float[n]> () }>
            has = OptionalHasElement (o)
            y = If (has) <
                then_branch = c () => (float[n] r) { r = OptionalGetElement (o) },
                else_branch = d () => (float[n] s) { s = Neg (x) }>
        }""",
        [dict(x=ramp(3), c=YES), dict(x=ramp(3), c=NO)],
    ),
    "an optional that a loop fills": (
        """g (int64 trips, bool go, optional(float[2]) start) => (optional(float[2]) last, float[t, 2] all) {
            last, all = Loop (trips, go, start) <
                body = b (int64 i, bool c, optional(float[2]) o)
                    => (bool d, optional(float[2]) p, float[2] e) {
                    d = Identity (c)
                    has = OptionalHasElement (o)
                    e = If (has) <
                        then_branch = a () => (float[2] r) { x = OptionalGetElement (o)  r = Add (x, x) },
                        else_branch = b () => (float[2] s) { s = Constant <value_floats = [1.0, 3.0]> () }>
                    p = Optional (e)
                }>
        }""",
        [dict(trips=np.array(n), go=YES, start=start) for n, start in [(3, None), (1, None), (2, ramp(2))]],
    ),
    "overridden constants": (
        "g (float[n, 2] x, float[2, m] w, float[] b) => (float[n, m] y) "
        "<float[2, 2] w = {1, 2, 3, 4}, float[1] b = {5}> { p = MatMul (x, w)  y = Add (p, b) }",
        [dict(x=ramp(3, 2)), dict(x=ramp(3, 2), w=-ramp(2, 5)), dict(b=ramp(1), x=ramp(1, 2), w=ramp(2, 2))],
    ),
    "an overridden axis": (
        "g (float[2, 3] x, int64[1] axes) => (float[] y) <int64[1] axes = {0}> { y = ReduceSum (x, axes) }",
        [dict(x=ramp(2, 3), axes=np.int64([1])), dict(x=ramp(2, 3))],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_run_gives_what_onnx_runtime_gives(name):
    text, runs = MODELS[name]
    with loaded(model := parse(text, 18)) as ours:
        pass  # and the file is gone
    for feeds in runs:
        assert_same(ours.run(feeds), onnx_runtime(model, feeds))
    assert_same(pickle.loads(pickle.dumps(ours)).run(runs[0]), onnx_runtime(model, runs[0]))


def test_a_loop_that_never_runs_leaves_its_optional_empty():
    model = parse(MODELS["an optional that a loop fills"][0], 18)
    assert_same(interpreted(model, dict(trips=np.array(0), go=YES, start=None)), [None, ramp(0, 2)])


PORTS = {
    "no rank": "(x: float32[...], z: float32[...]) -> (y: float32[...])",
    "a sequence through": "(s: sequence of float32[n], x: float32[m]) "
    "-> (t: sequence of float32[k], n: int64[])",
    "an optional in": "(x: float32[n], bias: optional float32[n]) -> (y: float32[n])",
}


@pytest.mark.parametrize("name", PORTS)
def test_the_ports_say_what_the_file_declares(name):
    with loaded(parse(MODELS[name][0], 18)) as model:
        assert repr(model) == f"<Model {PORTS[name]}>"


def test_new_lengths_compile_nothing(caplog):
    with loaded(parse(MODELS["a sequence through"][0])) as model, caplog.at_level(logging.WARNING):
        for n in range(4):
            items, length = model([ramp(i) for i in range(n)], ramp(2))
            assert len(items) == length == n + 1
    assert not caplog.records


def test_the_log_says_why_a_run_waited(caplog):
    with loaded(parse(MODELS["no rank"][0])) as model, caplog.at_level(logging.WARNING):
        model(ramp(2, 3), ramp(3))
    assert caplog.text.endswith("x has rank 2; z has rank 1\n")


def test_overriding_compiles_once_and_changes_no_other_run(caplog):
    with loaded(parse(MODELS["overridden constants"][0])) as model, caplog.at_level(logging.WARNING):
        assert [port.name for port in (*model.inputs, *model.overridable)] == ["x", "w", "b"]
        for b in 1, 2:
            assert_same(model.run(dict(x=ramp(1, 2), b=np.float32([b]))), [np.float32([[7 + b, 10 + b]])])
        assert_same(model.run(dict(x=ramp(1, 2))), [np.float32([[12, 15]])])
    assert len(caplog.records) == 1


MISFED = {
    "a sequence in": (dict(s="abc"), "must be a list of arrays, not a str"),
    "a sequence of mixed ranks": (dict(s=ramp(), i=0), "must be a list of arrays, not a ndarray"),
    "a sequence through": (dict(s=[np.zeros(2)], x=ramp(1)), "must be float32, not float64"),
    "an optional in": (dict(bias=ramp(2)), "'x' is missing"),
    "no rank": (dict(x=ramp(2, 3), z=ramp(4)), "cannot take"),
    "overridden constants": (dict(x=ramp(1, 2), w=ramp(3, 2)), "axis 0 must be 2"),
}


@pytest.mark.parametrize("name", MISFED)
def test_a_feed_that_does_not_fit_is_refused(name):
    feeds, message = MISFED[name]
    with loaded(parse(MODELS[name][0], 18)) as model, pytest.raises(InputError, match=message):
        model.run(feeds)


def test_initializers_of_the_oldest_files_are_constants():
    model = parse(MODELS["overridden constants"][0], 9)
    model.ir_version = 3
    with loaded(model) as ours:
        assert not ours.overridable
