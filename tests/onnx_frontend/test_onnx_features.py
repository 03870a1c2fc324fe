"""Trees, n-grams, determinants and packed weights, beyond what the node tests hold."""

import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from oarlock.errors import ModelFileError
from oarlock.frontends.onnx.mappers.gguf import FORMATS
from tests.onnx_frontend.harness import assert_same, compiled, interpreted, onnx_runtime, single_op


def forest(rng, x, trees=4, tests=7, **changed):
    """Full trees over whole numbers, so that splits tie, with every kind of test."""
    count = trees * tests
    children = 2 * np.arange(tests)[:, None] + [1, 2]
    are_leaves = children >= tests
    ids = np.concatenate([children + i * tests + are_leaves * (i - tests) for i in range(trees)])
    modes = rng.integers(0, 7, count, np.uint8)
    members = [n for _ in range(sum(modes == 6)) for n in (*rng.integers(0, 4, rng.integers(1, 4)), np.nan)]
    attributes = dict(
        n_targets=3,
        tree_roots=range(0, count, tests),
        nodes_featureids=rng.integers(0, x.shape[1], count),
        nodes_modes=numpy_helper.from_array(modes),
        nodes_splits=numpy_helper.from_array(rng.integers(0, 4, count).astype(x.dtype)),
        nodes_missing_value_tracks_true=rng.integers(0, 2, count),
        membership_values=numpy_helper.from_array(np.array(members, x.dtype)),
        nodes_truenodeids=ids[:, 0],
        nodes_falsenodeids=ids[:, 1],
        nodes_trueleafs=np.tile(are_leaves[:, 0], trees).astype(int),
        nodes_falseleafs=np.tile(are_leaves[:, 1], trees).astype(int),
        leaf_targetids=rng.integers(0, 3, count + trees),
        leaf_weights=numpy_helper.from_array(rng.uniform(0.01, 0.1, count + trees).astype(x.dtype)),
    )
    model = single_op("ai.onnx.ml.TreeEnsemble", x, **attributes | changed)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 5))
    return model


@pytest.mark.parametrize(
    ("aggregate", "transform"), [(0, 0), (1, 0), (2, 0), (3, 0), (1, 1), (1, 2), (1, 3), (1, 4)]
)
def test_a_forest_decides_as_in_onnx_runtime(aggregate, transform, rng):
    x = rng.choice(np.float32([0, 1, 2, 3, np.nan]), (50, 5))
    model, theirs = (
        forest(np.random.default_rng(0), x, aggregate_function=aggregate, post_transform=code)
        for code in (transform, {1: 2, 2: 1}.get(transform, transform))  # it swaps softmax and the logistic
    )
    run = compiled if aggregate == 0 else interpreted
    assert_same(run(model, {"x": x}), onnx_runtime(theirs, {"x": x}), atol=1e-5)


def test_a_tree_with_a_cycle_is_refused(rng):
    x = np.zeros((1, 2), np.float32)
    with pytest.raises(ModelFileError, match="a tree has a cycle"):
        interpreted(forest(rng, x, trees=1, nodes_truenodeids=[1, 0, 5, 0, 2, 4, 6]), {"x": x})


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shape", "shortest", "skips"), [((3, 30), 1, 2), ((40,), 2, 0), ((2, 2), 1, 3)])
def test_n_grams_are_counted_as_in_onnx_runtime(mode, shape, shortest, skips, rng):
    grams = [rng.permutation(list(itertools.product([-3, 0, 2, 7], repeat=n)))[: 3 * n] for n in (1, 2, 3)]
    x = rng.choice(np.int32([-3, 0, 2, 7, 9]), shape)
    model = single_op(
        "TfIdfVectorizer",
        x,
        mode=mode,
        min_gram_length=shortest,
        max_gram_length=3,
        max_skip_count=skips,
        ngram_counts=[0, 3, 15],
        ngram_indexes=rng.permutation(18),
        pool_int64s=np.concatenate(grams, None),
        weights=rng.random(18),
    )
    assert_same(interpreted(model, {"x": x}), onnx_runtime(model, {"x": x}))


def test_determinants_of_singular_and_permuted_matrices(rng):
    x = np.float32([rng.standard_normal((3, 3)), np.ones((3, 3)), np.zeros((3, 3)), np.eye(3)[[1, 0, 2]]])
    assert_same(compiled(single_op("Det", x), {"x": x}), [np.linalg.det(x)])


@pytest.mark.parametrize("run", [interpreted, pytest.param(compiled, marks=pytest.mark.slow)])
@pytest.mark.parametrize("format", FORMATS)
def test_packed_blocks_mean_what_the_reference_says(format, run, rng):
    count, size_bytes, _ = FORMATS[format]
    x = rng.integers(0, 256, 24 * size_bytes, np.uint8)
    model = single_op("DequantizePacked", x, opset=29, format=format, shape=[12, 2 * count])
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, {"x": x})
    assert_same(run(model, {"x": x}), expected, rtol=0, atol=0)
