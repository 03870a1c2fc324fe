"""Classical machine learning on numbers: counts of n-grams, and ensembles of decision trees."""

import graphlib
import math
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from oarlock import ops
from oarlock.errors import ModelFileError, Unsupported
from oarlock.frontends.mapping import MOST_PARTS
from oarlock.frontends.onnx.registry import Floats, Ints, choose, maps
from oarlock.ir import F32, I64, Array, Value, is_float, require, sizes


@maps("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(X: Value, Y: Value) -> Value:
    return ops.take(ops.expand_dims(X, 0) if X.rank == 1 else X, ops.flatten(Y), -1)


@maps("ai.onnx.ml.Binarizer")
def binarizer(X: Value, *, threshold: float = 0) -> Value:
    return ops.cast((threshold if is_float(X.dtype) else math.floor(threshold)) < X, X.dtype)


def _position(keys: Array, x: Value) -> Value:
    """Where x stands among the sorted `keys`, or their number if it is none of them."""
    at = ops.search_sorted(ops.constant(keys), x)
    return ops.where(ops.equal(ops.take(ops.constant(np.append(keys, 0)), at), x), at, len(keys))


def _gram_numbers(grams: Array, words: list[Value]) -> Value:
    """The row of `grams` that the `words` spell, or the number of rows. It narrows down a word at a time."""
    prefixes, found = np.zeros(len(grams), I64), ops.constant(0, I64)
    for column, word in zip(grams.T, words, strict=True):
        vocabulary, numbers = np.unique(column, return_inverse=True)
        keys, prefixes = np.unique(prefixes * (len(vocabulary) + 1) + numbers, return_inverse=True)
        found = _position(keys, found * (len(vocabulary) + 1) + _position(vocabulary, word))
    require(len(keys) == len(grams), "an n-gram is in the pool twice")
    return ops.take(ops.constant(np.append(np.argsort(prefixes), len(grams))), found)


@maps("TfIdfVectorizer")
def tf_idf_vectorizer(
    X: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Value:
    """The pool lists the 1-grams, the 2-grams and so on, and `ngram_counts` says where each kind starts."""
    if max_skip_count * min(max_gram_length, len(ngram_counts)) ** 2 > MOST_PARTS:
        raise Unsupported(f"n-grams of {max_gram_length} with {max_skip_count} skips are too many to count")
    text = ops.cast(ops.expand_dims(X, 0) if X.rank == 1 else X, I64)
    width, first = max(ngram_indexes) + 1, 0
    counts = ops.full([text.shape[0], width + 1], 0, F32)  # the last column counts what is not in the pool
    for n, pool in enumerate(np.split(np.array(pool_int64s, I64), ngram_counts[1:]), 1):
        grams = pool.reshape(-1, n)
        columns, first = (
            ops.constant([*ngram_indexes[first : first + len(grams)], width], I64),
            first + len(grams),
        )
        if not (len(grams) and min_gram_length <= n <= max_gram_length):
            continue
        for step in range(1, max_skip_count + 2) if n > 1 else [1]:
            places = sizes.maximum(text.shape[1] - (n - 1) * step, 0)
            words = [ops.take(text, ops.iota(places) + i * step, 1) for i in range(n)]
            hits = ops.take(columns, _gram_numbers(grams, words))
            counts = ops.scatter_elements(counts, hits, ops.full(hits.shape, 1, F32), 1, "add")
    y = ops.reshape(ops.narrow(counts, 1, 0, width), [*X.shape[:-1], width])
    y = choose("mode", mode, {"TF": y, "TFIDF": y, "IDF": ops.minimum(y, 1)})
    if not weights or mode == "TF":
        return y
    return y * ops.scatter(
        ops.full([width], 1, F32), ops.constant(ngram_indexes, I64), ops.constant(weights, F32)
    )


def _softmax_of_nonzero(x: Value) -> Value:
    e = ops.where(abs(x) > 1e-7, ops.exp(x - ops.reduce_max(x, -1, keepdims=True)), 0)
    return e / ops.reduce_sum(e, -1, keepdims=True)


def _probit(p: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, which both ONNX and its runtime use."""
    x, a = p * 2 - 1, 0.147
    log = ops.log((1 - x) * (1 + x))
    v = log / 2 + 2 / (3.14159 * a)
    return ops.sign(x) * ops.sqrt(ops.sqrt(v * v - log / a) - v) * math.sqrt(2)


_TRANSFORMS: dict[int, Callable[[Value], Value]] = {
    0: lambda x: x,
    1: ops.softmax,
    2: ops.sigmoid,
    3: _softmax_of_nonzero,
    4: _probit,
}
_TESTS: dict[int, Callable[[Value, Value], Value]] = {
    0: ops.less_equal,
    1: ops.less,
    2: ops.greater_equal,
    3: ops.greater,
    4: ops.equal,
    5: ops.not_equal,
}
_MEMBER = len(_TESTS)
_AVERAGE, _AGGREGATES = 0, dict[int, ops.Combiner](enumerate(["add", "add", "minimum", "maximum"]))


def _depth(children: Array) -> int:
    """The most tests on a way to a leaf. `children` has a row for each test; higher numbers are leaves."""
    depths: dict[int, int] = {}
    tests = dict(enumerate(children.tolist()))
    try:
        for node in graphlib.TopologicalSorter(tests).static_order():
            depths[node] = 1 + max(map(depths.__getitem__, tests[node])) if node in tests else 0
    except graphlib.CycleError:
        raise ModelFileError("a tree has a cycle") from None
    return max(depths.values())


def _sets(members: Array, has_set: Array) -> tuple[Array, Array]:
    """Each node's row in a table of sets, and that table, padded with NaN. NaN ends each set of `members`."""
    sets = np.split(members, np.flatnonzero(np.isnan(members))[:-1] + 1)
    table = np.full((len(sets), max(map(len, sets))), np.nan, members.dtype)
    for row, values in zip(table, sets):
        row[: len(values)] = values
    return np.maximum(np.cumsum(has_set) - 1, 0), table


@maps("ai.onnx.ml.TreeEnsemble", since=5, ignores={"nodes_hitrates"})
def tree_ensemble(
    X: Value,
    *,
    aggregate_function: int = 1,
    leaf_targetids: Ints,
    leaf_weights: Array,
    membership_values: Array | None = None,
    n_targets: int,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    post_transform: int = 0,
    tree_roots: Ints,
) -> Value:
    """Every row goes down every tree at once, a level at a time. Leaves are numbered after the tests."""
    transform = choose("post_transform", post_transform, _TRANSFORMS)
    tests = len(nodes_modes)
    are_leaves = np.array([nodes_falseleafs, nodes_trueleafs], bool).T
    children = np.array([nodes_falsenodeids, nodes_truenodeids], I64).T + tests * are_leaves
    modes = np.unique(nodes_modes).tolist()

    def descend(nodes: Value, _: Value) -> list[Value]:
        at = ops.minimum(nodes, tests - 1)

        def own(table: npt.ArrayLike) -> Value:
            return ops.take(ops.constant(np.asarray(table)), at)

        def passes(mode: int) -> Value:
            if mode != _MEMBER or membership_values is None:
                return choose("nodes_modes", mode, _TESTS)(x, own(nodes_splits))
            rows, table = _sets(membership_values, nodes_modes == _MEMBER)
            return ops.reduce_any(
                ops.equal(ops.take(ops.constant(table), own(rows)), ops.expand_dims(x, -1)), -1
            )

        x = ops.take_along_axis(X, own(nodes_featureids), 1)
        holds = passes(modes[0])
        for mode in modes[1:]:
            holds = ops.where(own(nodes_modes == mode), passes(mode), holds)
        if any(nodes_missing_value_tracks_true):
            holds |= ops.is_nan(x) & own(np.array(nodes_missing_value_tracks_true, bool))
        child = ops.take(ops.constant(children.ravel()), at * 2 + ops.cast(holds, I64))
        return [ops.where(nodes < tests, child, nodes)]

    roots = ops.broadcast_to(ops.constant(tree_roots, I64), [X.shape[0], len(tree_roots)])
    leaves = ops.fold(descend, [roots], [ops.iota(_depth(children))])[0] - tests
    targets, scores = (ops.take(ops.constant(np.asarray(x)), leaves) for x in (leaf_targetids, leaf_weights))
    combine, shape = choose("aggregate_function", aggregate_function, _AGGREGATES), [X.shape[0], n_targets]
    start = ops.full(shape, ops.identity_of(combine, X.dtype), X.dtype)
    y = ops.scatter_elements(start, targets, scores, 1, combine)
    y = y / len(tree_roots) if aggregate_function == _AVERAGE else ops.where(ops.equal(y, start), 0, y)
    return transform(y)
