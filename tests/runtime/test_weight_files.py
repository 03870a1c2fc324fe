"""Weights are mapped from the cache and stored once, and whatever is wrong with their files costs time."""

import gc
import logging
import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import oarlock
from oarlock.driver import digests, disk_cache, snapshot, weight_files
from oarlock.errors import ModelFileError, OarlockError
from oarlock.frontends import tensor_data
from tests.runtime.models import graph_of, in_new_process
from tests.runtime.test_disk_cache import DAMAGE, refuse
from tests.systems import on_linux, on_posix

W = np.random.default_rng(0).integers(-8, 9, (1024, 768)).astype("f")  # whole numbers add exactly
X = np.ones((2, 1024), "f")
ONE_COPY = 4 << 20  # W's 3 MB, in whole huge pages

PRODUCT = "m (float[N, 1024] x) => (float[A, B] y) { y = MatMul(x, w) }"
WITH_VARIANTS = """m (float[N, 1024] x, int64[1] axes) => (float[A, B] y)
    { p = MatMul(x, w) y = ReduceSum(p, axes) }"""
BRANCHES = """m (float[N, 1024] x, bool flag) => (float[A, B] y) {
    y = If(flag) <then_branch = a () => (float[A, B] p) { p = MatMul(x, w) },
                  else_branch = b () => (float[A, B] n) { q = MatMul(x, twin) n = Neg(q) }> }"""


def save(path, graph=PRODUCT, weights=W):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {graph}')
    names = ["w", "twin"] if "twin" in graph else ["w"]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(weights, name) for name in names)
    onnx.save(model, path)
    return path


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Also makes a few megabytes count as a large file."""
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(snapshot, "_LARGE_BYTES", 1 << 20)
    monkeypatch.setattr(tensor_data, "_LEAST_MAPPED_BYTES", 1 << 20)
    monkeypatch.setattr(digests, "_PART_BYTES", 1 << 20)
    return disk_cache.folder()


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "m.onnx")


def large_files(cache):
    return [path for path in cache.iterdir() if path.stat().st_size > 1 << 20]


def stored_bytes(cache):
    return sum(path.stat().st_size for path in large_files(cache))


def check(file, weights=W):
    np.testing.assert_array_equal(oarlock.load(file)(X), X @ weights)


def test_both_branches_share_equal_weights(cache, tmp_path):
    model = oarlock.load(save(tmp_path / "m.onnx", BRANCHES))
    for flag, sign in (True, 1), (False, -1):
        np.testing.assert_array_equal(model(X, np.array(flag)), sign * X @ W)
    assert stored_bytes(cache) == ONE_COPY


@on_posix
def test_variants_share_one_copy_and_the_files_are_not_copied(cache, tmp_path):
    model = oarlock.load(file := save(tmp_path / "m.onnx", WITH_VARIANTS))
    file.unlink()
    for axis in 0, 1:
        np.testing.assert_array_equal(model(X, [axis]), (X @ W).sum(axis, keepdims=True))
    assert stored_bytes(cache) == ONE_COPY


@on_posix
def test_a_large_file_that_is_written_into_gives_no_variant(tmp_path):
    model = oarlock.load(file := save(tmp_path / "m.onnx", WITH_VARIANTS))
    save(file, WITH_VARIANTS, -W)
    with pytest.raises(ModelFileError, match="changed since it was loaded"):
        model(X, [0])


def test_arrays_that_differ_in_one_element_are_kept_apart():
    other = W.copy()
    other[0, 100] += 1
    with weight_files.Writer("family", may_cache=False) as writer:
        places = [writer.locate(array) for array in (W, other, W.copy())]
    assert places[0] == places[2] != places[1]


@on_linux
def test_two_models_map_the_file_once_and_drop_it_with_the_last(cache, file):
    def mappings():
        return Path("/proc/self/maps").read_text().count(str(cache))

    models = [oarlock.load(file) for _ in range(2)]
    assert mappings() == 1
    models.clear()
    assert mappings() == 0


@pytest.mark.parametrize("damage", [*DAMAGE, "removed"])
def test_a_damaged_file_is_packed_again(damage, cache, file):
    older = oarlock.load(file)
    if os.name != "posix":  # a file that is mapped cannot be damaged there
        older = None
    DAMAGE.get(damage, os.unlink)(*large_files(cache))
    for _ in range(2):
        check(file)
    del older


@on_posix
def test_a_model_outlives_the_cache(cache, file):
    model = oarlock.load(file)
    shutil.rmtree(cache)
    np.testing.assert_array_equal(model(X), X @ W)


@on_posix
def test_a_warm_load_reads_neither_the_model_nor_its_weights(file, monkeypatch):
    monkeypatch.setattr(disk_cache, "SETTLING_SECONDS", 1e-6)
    check(file)
    monkeypatch.setattr(digests, "_hash", refuse(5))
    monkeypatch.setattr(weight_files, "_is_intact", refuse(5))
    monkeypatch.setattr(weight_files, "Writer", refuse(5))
    check(file)


@pytest.mark.parametrize("settling_seconds", [1e-6, 60])
def test_new_weights_of_the_same_size_and_date_are_noticed(settling_seconds, file, monkeypatch):
    monkeypatch.setattr(disk_cache, "SETTLING_SECONDS", settling_seconds)
    check(file)
    before = file.stat()
    os.utime(save(file, weights=-W), ns=(before.st_atime_ns, before.st_mtime_ns))
    check(file, -W)


def test_a_read_only_cache_still_gives_its_weights(cache, file, monkeypatch):
    check(file)
    for seal in cache.glob(f"*{disk_cache.SEAL}*"):
        seal.unlink()
    for function in ("mkdir", "utime", "unlink"):
        monkeypatch.setattr(os, function, refuse(30))
    monkeypatch.setattr(disk_cache, "draft", refuse(30))
    monkeypatch.setattr(weight_files, "Writer", refuse(5))
    check(file)


def load_with_little_room(path, most_bytes):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    y = oarlock.load(path)(np.ones((1, 1024), "f"))
    print(y.sum())


@pytest.mark.parametrize("most_bytes", [100, 1 << 20])
@on_posix
def test_a_full_disk_leaves_the_weights_in_memory(most_bytes, cache, file):
    printed = in_new_process(load_with_little_room, str(file), most_bytes, PYTHONDONTWRITEBYTECODE="1")
    assert float(printed) == W.sum()
    assert not list(cache.glob("draft*"))


def test_weights_beyond_the_size_of_the_cache_are_reported(cache, file, monkeypatch, caplog):
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", "2MB")
    with caplog.at_level(logging.WARNING, "oarlock"):
        check(file)
    assert "OARLOCK_CACHE_SIZE" in caplog.text
    assert not large_files(cache)


def test_weights_that_just_fit_are_kept(cache, file, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", "4.2MB")
    monkeypatch.setattr(disk_cache, "_TRIMS", 1 << 30)
    monkeypatch.setattr(weight_files, "_LEAST_PREPARED_BYTES", 1 << 20)
    check(file)
    assert stored_bytes(cache) == ONE_COPY


def test_weights_in_use_outlast_newer_ones(cache, file, tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", "9MB")
    check(file)
    (first,) = large_files(cache)
    check(save(tmp_path / "second.onnx", weights=-W), -W)
    check(file)
    check(save(tmp_path / "third.onnx", weights=2 * W), 2 * W)
    assert first in large_files(cache)
    assert stored_bytes(cache) == 2 * ONE_COPY


@pytest.mark.parametrize(
    ("setting", "size"), [("0", 0), ("512", 512), ("1.5 GiB", 3 << 29), ("40m", 40 << 20)]
)
def test_the_size_is_a_setting(setting, size, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", setting)
    assert disk_cache.capacity_bytes() == size


def test_a_size_that_is_none_is_refused(file, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", "plenty")
    with pytest.raises(OarlockError, match="OARLOCK_CACHE_SIZE"):
        oarlock.load(file)


def test_a_graph_leaves_no_weights_in_the_cache(cache):
    np.testing.assert_array_equal(oarlock.compile(graph_of(lambda x: x @ W, x=[2, 1024]))(X), X @ W)
    assert not large_files(cache)


def test_emptying_a_file_does_no_harm_to_its_reader(file):
    contents = file.read_bytes()
    with tensor_data.mapped():
        data = tensor_data.read(file, 0, len(contents))
        (writer := threading.Thread(target=file.write_bytes, args=[b""])).start()
        writer.join(0.05)
        assert data.tobytes() == contents
    writer.join()
    assert file.stat().st_size == 0


def test_compiling_leaves_the_interpreter_alone(file):
    def settings():
        return sys.getswitchinterval(), gc.get_threshold(), gc.isenabled()

    seen = []
    oarlock.load(file, progress=lambda *_: seen.append(settings()))
    assert set(seen) == {settings()}
