"""Real models, quantised by ONNX Runtime's tools or by ours."""

import numpy as np
import pytest

import oarlock
from benchmarks import text, zoo
from benchmarks.rows import ROWS
from oarlock.ir.distances import relative_error
from tests.onnx_frontend.harness import onnx_runtime

pytestmark = pytest.mark.slow

FILES = "v6-rec-int8 v6-rec-qlinear mobilenetv3-int8 unet-int8 resnext50-int8 minilm-int8 minilm-4bit".split()


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_as_close_to_its_original_as_on_onnx_runtime_and_its_layers_are_in_integers(name):
    row = ROWS[name]
    path, feeds = zoo.path(row.model), [row.feeds(call) for call in range(10, 14)]
    model, original = oarlock.load(path), oarlock.load(zoo.path(row.original, "onnx"))
    ours, theirs, truth = (
        np.stack([run(x)[0] for x in feeds])
        for run in (model.run, lambda x: onnx_runtime(path, x), original.run)
    )
    assert relative_error(ours, truth) < 1.3 * relative_error(theirs, truth)
    profile = model.profile(feeds[0], 1)
    in_integers = sum(line.work.flops for line in profile if "int" in line.work.algorithm)
    assert in_integers > 0.9 * sum(line.work.flops for line in profile)


def read_alike(quick, exact, batches):
    pairs = [(quick(x), exact(x)) for x in batches]
    alphabet = [chr(0x4E00 + k) for k in range(pairs[0][0].shape[-1])]
    same = [a == b for pair in pairs for a, b in zip(*(text.decode(y, alphabet) for y in pair))]
    return np.mean(same), np.sqrt(np.mean([relative_error(*pair) ** 2 for pair in pairs]))


def test_int8_reads_hard_lines_as_fp32_does():
    quick, exact = (oarlock.load(zoo.path("v6-rec"), precision=each) for each in ("int8", "fp32"))
    assert read_alike(quick, exact, (text.hard_lines(seed=seed) for seed in range(20)))[0] >= 0.95


def test_a_recipe_keeps_its_error_on_lines_that_were_not_samples():
    path = zoo.path("v4-rec")
    recipe = oarlock.quantize(path, [{"x": text.hard_lines(seed=seed)} for seed in range(4)], max_error=0.05)
    assert set(recipe.layers.values()) > {"fp32"}
    lines = (text.hard_lines(seed=seed) for seed in range(100, 130))
    assert read_alike(oarlock.load(path, precision=recipe), oarlock.load(path), lines)[1] < 0.075
