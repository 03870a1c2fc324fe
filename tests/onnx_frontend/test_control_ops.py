"""Control flow built from Python callables."""

import numpy as np
import pytest

import oarlock
from oarlock import ir, ops
from oarlock.errors import InputError, Unsupported

X = np.float32([[1, 2], [3, 4], [5, 6]])


def matrix():
    return ops.parameter("x", "float32", [ir.Symbol("n"), 2])


@pytest.fixture(params=["interpreted", "compiled"])
def run(request):
    def run(x, outputs):
        graph = ir.Graph([x], outputs)
        ir.verify(graph)
        return (
            ir.interpret(graph, [X])
            if request.param == "interpreted"
            else oarlock.compile(graph).run({"x": X})
        )

    return run


def test_a_known_condition_calls_one_branch():
    x = matrix()
    assert ops.if_else(ops.size_tensor(x.shape[0]) >= 0, lambda: [x], pytest.fail) == [x]


def test_a_region_keeps_outer_constants_instead_of_capturing_them():
    x, w = matrix(), ops.transpose(ops.constant(X), (1, 0))
    (y,) = ops.if_else(ops.reduce_sum(x) > 0, lambda: [x @ w], lambda: [x])
    assert y.node.inputs[1:] == (x,)


def test_branches_of_different_ranks_are_refused():
    x = matrix()
    with pytest.raises(Unsupported, match="differ in dtype or rank"):
        ops.if_else(ops.reduce_sum(x) > 0, lambda: [x], lambda: [ops.reduce_sum(x)])


def test_state_grows_from_empty(run):
    x = matrix()

    def append(rows):
        return [ops.concat([rows, ops.narrow(x, 0, rows.shape[0], 1) * 2])]

    state = ops.while_loop(
        lambda rows: ops.size_tensor(rows.shape[0]) < x.shape[0], append, [ops.full([0, 2], 0, "float32")]
    )
    np.testing.assert_array_equal(*run(x, state), X * 2)


def test_nested_folds_see_each_others_values(run):
    x = matrix()

    def products(row):
        return ops.fold(lambda other: [ops.reduce_sum(row * other)], [], [x], reverse=True)

    np.testing.assert_array_equal(*run(x, ops.fold(products, [], [x])), X @ X.T)


def test_emitted_values_must_keep_their_shape(run):
    x = matrix()
    _, emitted = ops.loop(
        ops.constant(True), lambda i: [i < 2, i + 1, ops.narrow(x, 0, 0, *ops.sizes_of(i))], [ops.constant(1)]
    )
    with pytest.raises(InputError, match="cannot be stacked"):
        run(x, [emitted])


@pytest.mark.parametrize("trips", [0, 1, 2, 5])
def test_a_fold_hands_its_state_from_trip_to_trip(trips):
    x, rows = matrix(), np.arange(2 * trips, dtype=np.float32).reshape(trips, 2)
    start = [ops.constant(np.float32([1, 2])), ops.constant(np.float32([3, 5]))]
    graph = ir.Graph([x], ops.fold(lambda a, b, row: [b, a * 2 + row, a - b], start, [x]))
    for result, expected in zip(oarlock.compile(graph).run([rows]), ir.interpret(graph, [rows]), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_bad_index_in_a_late_trip_is_reported():
    ids, table = ops.parameter("ids", "int64", [ir.Symbol("n")]), ops.constant(X)
    model = oarlock.compile(ir.Graph([ids], ops.fold(lambda i: [ops.take(table, i)], [], [ids])))
    np.testing.assert_array_equal(model([2, 0, 1]), X[[2, 0, 1]])
    with pytest.raises(InputError, match="out of range"):
        model([2, 0, 3])
