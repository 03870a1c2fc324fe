"""Graphs: their order, guards, rebuilding, printing, verifying and interpreting."""

import gc
import weakref

import numpy as np
import pytest

from oarlock import ops
from oarlock.errors import GraphError
from oarlock.ir import Graph, Symbol, interpret, located, verify
from oarlock.ir.verifier import BrokenGraph

n, m = Symbol("n"), Symbol("m")

add = ops.Elementwise("add")  # the bare op, which takes two free sizes to be equal


def vector(name, size, dtype="float32"):
    return ops.parameter(name, dtype, [size])


def names(graph):
    return [node.op.name for node in graph.nodes]


def test_a_graph_holds_its_inputs_and_what_its_outputs_need_once_each():
    x, unused = vector("x", 3), vector("unused", 3)
    ops.exp(x)
    y = ops.tanh(x)
    graph = Graph([x, unused], [y * y, y])
    assert names(graph) == ["input", "input", "tanh", "multiply"]
    assert len(graph.users[y]) == 2


def test_a_graph_may_be_deeper_than_pythons_stack():
    y = x = vector("x", 1)
    for _ in range(3000):
        y = -y
    assert interpret(Graph([x], [y]).rebuild(), [np.float32([2])])[0] == 2


def test_an_undeclared_input_is_named():
    with pytest.raises(GraphError, match="'stray'"):
        Graph([], [-vector("stray", 3)])


def test_a_mismatch_of_numbers_is_refused_at_once_and_says_where():
    with pytest.raises(GraphError, match=r"layer 7\n.*add\(f32\[3\], f32\[4\]\)"), located("layer 7"):
        vector("a", 3) + vector("b", 4)


def test_what_cannot_be_proved_is_a_guard_and_what_can_is_not():
    a, b = vector("a", n), vector("b", m)
    assert [str(guard) for guard in Graph([a, b], [add(a, b)]).guards] == ["n == m"]
    assert Graph([a], [a + a]).guards == ()


def test_substitution_runs_the_shape_rules_again():
    a, b = vector("a", n), vector("b", m)
    graph = Graph([a, b], [add(a, b)])
    assert graph.substitute({n: 1, m: 5}).outputs[0].shape == (5,)
    with pytest.raises(GraphError, match="2 is not 5"):
        graph.substitute({n: 2, m: 5})


def test_a_guard_outlives_the_node_that_made_it():
    a, b = vector("a", n), vector("b", m)
    graph = Graph([a, b], [add(a, b)]).rebuild(lambda old, new: new.inputs[:1] or None)
    assert names(graph) == ["input", "input"]
    with pytest.raises(GraphError, match="2 is not 5"):
        graph.substitute({n: 2, m: 5})


def test_rebuilding_copies_only_what_follows_a_change():
    x = vector("x", 3)
    kept = ops.tanh(x)
    graph = Graph([x], [-ops.exp(kept)], ["y"], name="small", metadata={"key": "value"})
    rebuilt = graph.rebuild(lambda old, new: [ops.sin(*new.inputs)] if old.op.name == "exp" else None)
    assert names(rebuilt) == ["input", "tanh", "sin", "negative"]
    assert rebuilt.nodes[1] is kept.node
    assert (rebuilt.name, rebuilt.output_names, rebuilt.metadata) == ("small", ("y",), {"key": "value"})
    assert names(graph) == ["input", "tanh", "exp", "negative"]


def test_a_size_keeps_its_binder_alive_and_ahead_of_it():
    count = vector("count", 1, "int64")
    graph = Graph([count], [ops.iota(*ops.sizes_of(count + 1))])
    rebuilt = graph.rebuild(lambda old, new: [new.inputs[0] * 2] if old.op.name == "add" else None)
    verify(rebuilt, graph)
    assert interpret(graph, [np.int64([3])])[0].tolist() == [0, 1, 2, 3]
    assert interpret(rebuilt, [np.int64([3])])[0].tolist() == [0, 1, 2, 3, 4, 5]


def test_the_printed_form():
    x, y = ops.parameter("x", "float32", [n, 8]), ops.parameter("y", "float32", [m, 8])
    z = ops.reduce_sum(add(x, y) * 0.5 + np.ones(8, np.float32), 1, keepdims=True)
    assert str(Graph([x, y], [z], name="demo")).splitlines() == [
        "graph 'demo'(%0 'x': f32[n, 8], %1 'y': f32[m, 8]) {",
        "  guard n == m",
        "  %2: f32[n, 8] = add(%0, %1)",
        "  %3: f32[n, 8] = multiply(%2, f32[]{0.5})",
        "  %4: f32[n, 8] = add(%3, f32[8]{...})",
        "  %5: f32[n, 1] = reduce(%4, combine=add, axes=[1])",
        "  return %5",
        "}",
    ]


BREAKAGES = {
    "another dtype": (lambda x: [ops.cast(x, "float64")], r"f32\[4\] became f64\[4\]"),
    "another size": (lambda x: [ops.narrow(x, 0, 0, 3)], r"f32\[4\] became f32\[3\]"),
    "another rank": (lambda x: [ops.reshape(x, [4, 1])], r"became f32\[4, 1\]"),
    "another output": (lambda x: [x, x], "1 values became 2"),
    "a size from nowhere": (lambda x: [x * m], "before anything gives it a value"),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_the_verifier_names_the_fault_and_the_culprit(name):
    outputs, message = BREAKAGES[name]
    x = vector("x", 4)
    with pytest.raises(BrokenGraph, match=f"my pass broke 'graph': .*{message}"):
        verify(Graph([x], outputs(x)), Graph([x], [-x]), blame="my pass")


def test_the_interpreter_checks_real_shapes_and_can_work_in_float64():
    a, b = vector("a", n), vector("b", m)
    graph, big, one = Graph([a, b], [a + b - a]), np.float32([1e9, 1e9]), np.float32([1, 1])
    assert interpret(graph, [big, one])[0].tolist() == [0, 0]
    assert interpret(graph, [big, one], precise=True)[0].tolist() == [1, 1]
    with pytest.raises(GraphError, match="2 is not 3"):
        interpret(graph, [big, np.float32([1, 2, 3])])


def test_arithmetic_on_a_size_from_data_does_not_keep_its_graph_alive():
    found = ops.nonzero(ops.parameter("x", "float32", [5]))
    halves = ops.slice_axis(found, 1, 0, None, 2)
    ops.pad(found, [(0, 0), (0, halves.shape[1] // 3)])
    alive = weakref.ref(found)
    del found, halves
    gc.collect()
    assert alive() is None
