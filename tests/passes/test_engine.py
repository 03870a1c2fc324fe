"""The rule engine: matching, readers, regions, the log, limits, blame, and linear time."""

import numpy as np
import pytest

from oarlock import ops, passes
from oarlock.errors import InputError, OarlockError
from oarlock.ir import Graph, Symbol, Value, interpret, located, regions
from oarlock.ir.verifier import BrokenGraph
from oarlock.passes import Const, Decline, P, Scalar, rule
from oarlock.testing import remaining_ops


def vector(name="x", size=4, dtype="float32"):
    return ops.parameter(name, dtype, [size])


@rule(P.exp(P.x) * P.c)
def scale_inside_exp(x: Value, c: Scalar):
    return ops.exp(x + float(np.log(c))) if c > 0 else Decline("the factor has no logarithm")


MATCHES = {
    "as written": (lambda x: [ops.exp(x) * 2], ["add", "exp"]),
    "operands swapped": (lambda x: [2 * ops.exp(x)], ["add", "exp"]),
    "again on its own result": (lambda x: [ops.exp(x) * 2 * 3], ["add", "add", "exp"]),
    "another function": (lambda x: [ops.sin(x) * 2], ["sin", "multiply"]),
    "not a scalar": (lambda x: [ops.exp(x) * np.ones(4)], ["exp", "multiply"]),
    "declined": (lambda x: [ops.exp(x) * -2], ["exp", "multiply"]),
    "read by another node": (lambda x: [(e := ops.exp(x)) * 2, -e], ["exp", "multiply", "negative"]),
    "read through an equal node": (lambda x: [-ops.exp(x), ops.exp(x) * 2], ["exp", "negative", "multiply"]),
    "an output too": (lambda x: [(e := ops.exp(x)) * 2, e], ["exp", "multiply"]),
}


@pytest.mark.parametrize("name", MATCHES)
def test_where_a_rule_fires(name):
    outputs, expected = MATCHES[name]
    x = vector()
    assert remaining_ops(passes.rewrite(Graph([x], outputs(x)), [scale_inside_exp])) == expected


def test_equal_nodes_and_small_constants_merge_but_zeros_of_two_signs_do_not():
    x = vector()
    merged = passes.rewrite(Graph([x], [ops.tanh(x * 2), ops.tanh(x * 2), x * 0.0, x * -0.0]), [])
    assert remaining_ops(merged) == ["multiply", "tanh", "multiply", "multiply"]


def test_equal_binders_merge_and_so_do_their_sizes():
    x = vector()
    merged = passes.optimize(Graph([x], [ops.iota(ops.nonzero(x).shape[1]) for _ in range(2)]))
    assert remaining_ops(merged) == ["non_zero", "iota"]
    assert [y.tolist() for y in interpret(merged, [np.float32([1, 0, 2, 0])])] == [[0, 1], [0, 1]]


def test_a_folded_binder_gives_its_sizes_their_values():
    x = vector(size=Symbol("n"))
    count = ops.nonzero(ops.constant([1, 0, 1])).shape[1]
    assert passes.fold_constants(Graph([x], [ops.narrow(x, 0, 0, count)])).outputs[0].shape == (2,)


def test_random_numbers_are_neither_folded_nor_merged():
    graph = passes.optimize(Graph([], [ops.Entropy()(), ops.Entropy()()]))
    assert len({y.item() for _ in range(2) for y in interpret(graph, [])}) == 4


def test_folding_makes_views_and_does_not_fill_memory():
    weights = np.ones((300, 400), np.float32)
    outputs = [
        ops.flip(ops.transpose(ops.constant(weights), [1, 0]), 0),
        ops.full([1 << 20] * 2, 1, "int8") + 1,
    ]
    folded = passes.optimize(Graph([], outputs))
    assert np.shares_memory(folded.outputs[0].op.array, weights)
    assert remaining_ops(folded) == ["broadcast"]


def test_a_huge_result_is_left_to_run_time_whatever_op_makes_it():
    row = ops.constant(np.broadcast_to(np.int8(1), [1 << 27]))
    assert remaining_ops(passes.optimize(Graph([], [ops.concat([row] * 1000)]))) == ["concat"]


def test_regions_are_rewritten_and_a_fault_in_one_waits_until_it_runs():
    x, go = vector(), ops.parameter("go", "bool", [])
    branches = (
        lambda: [ops.negative(-x) * 6],
        lambda: [ops.take(ops.constant([1.0]), ops.constant([0, 0, 0, 9]))],
    )
    graph = passes.optimize(Graph([x, go], ops.if_else(go, *branches)))
    assert remaining_ops(regions(graph.outputs[0].op)["then"]) == ["multiply"]
    assert interpret(graph, [np.ones(4, np.float32), np.True_])[0].tolist() == [6] * 4
    with pytest.raises(InputError, match="out of range"):
        interpret(graph, [np.ones(4, np.float32), np.False_])


def test_the_guard_of_a_removed_node_stays():
    x = vector(size=Symbol("n"))
    graph = passes.optimize(Graph([x], [ops.expect_at_least(x, x.shape[0], 3, "too short")]))
    assert (remaining_ops(graph), [guard.message for guard in graph.guards]) == ([], ["too short"])


def test_the_log_numbers_firings_and_gives_reasons():
    x, log = vector(), []
    with located("layer 1"):
        outputs = [ops.exp(x) * 2, ops.exp(-x) * -2]
    passes.optimize(Graph([x], outputs), [scale_inside_exp], log=log)
    assert list(dict.fromkeys(map(str, log))) == [
        "scale_inside_exp at layer 1 fired (#1)",
        "scale_inside_exp at layer 1 declined: the factor has no logarithm",
    ]


def test_every_limit_gives_the_first_firings_and_an_equal_graph(rng):
    x, w = (
        ops.parameter("x", "float32", [1, 2, 3, 3]),
        ops.constant(rng.random((2, 2, 1, 1)) - 0.5, "float32"),
    )
    graph, arrays = (
        Graph([x], [ops.conv(ops.hard_swish(ops.conv(x, w) * 2 - 1), w)]),
        [rng.random(x.shape, "f")],
    )
    passes.optimize(graph, log=(whole := []))
    firings = [event for event in whole if event.number]
    assert len(firings) > 20
    for limit in range(len(firings) + 1):
        partly = passes.optimize(graph, log=(log := []), limit=limit)
        assert [event for event in log if event.number] == firings[:limit]
        np.testing.assert_allclose(interpret(partly, arrays), interpret(graph, arrays), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("fault", [lambda x: ops.cast(x, "float64"), lambda x: x + np.ones(3)])
def test_a_rule_that_breaks_the_graph_is_named(fault):
    @rule(P.exp(P.x))
    def careless(x: Value):
        return fault(x)

    x = vector()
    with pytest.raises(BrokenGraph, match="careless broke 'graph'"):
        passes.rewrite(Graph([x], [ops.exp(x)]), [careless])


def test_a_rule_that_never_rests_is_named_and_the_graph_is_still_right():
    @rule(P.x + P.c)
    def restless(x: Value, c: Const):
        return c + x

    x = vector()
    with pytest.warns(UserWarning, match="restless keeps firing"):
        graph = passes.rewrite(Graph([x], [x + 1]), [restless])
    assert remaining_ops(graph) == ["add"]


def test_an_unknown_rule_is_refused_with_the_known_ones():
    with pytest.raises(OarlockError, match=r"no rule 'fold'\n.*fold_constant"):
        passes.optimize(Graph([], []), ["fold"])


def test_work_grows_with_the_graph_and_no_faster():
    def visits(layers):
        seen = []

        @rule(P.op(*P.operands))
        def count(context):
            seen.append(context.node)

        y = x = ops.parameter("x", "float32", [1, 2, 3, 3])
        for _ in range(layers):
            y = y + ops.hard_swish(ops.conv(y, ops.constant(np.ones((2, 2, 1, 1), "f"))) * 2 + 1)
        passes.optimize(Graph([x], [y]), [*passes.RULES, count])
        return len(seen)

    assert visits(60) <= 4.1 * visits(15)


@pytest.mark.parametrize(("asks", "tries"), [(False, 1), (True, 2)])
def test_a_later_sweep_tries_a_silent_rule_again_only_if_it_asked_about_the_graph(asks, tries):
    tried = []

    @rule(P.sin(P.x))
    def say_nothing(x: Value, context):
        tried.append(asks and context.readers(x))

    x = vector()
    passes.rewrite(Graph([x], [ops.exp(ops.sin(x)) * 2]), [say_nothing, scale_inside_exp])
    assert len(tried) == tries
