"""A loaded model compiles its variants from the files that it was loaded from, whatever becomes of them."""

import os
import pickle
import shutil

import numpy as np
import onnx
import pytest

import oarlock
from oarlock.driver import disk_cache
from oarlock.errors import ModelFileError


def save(folder, weight, count):
    """a + b + weight, where a length of 1 that broadcasts after a product needs a variant."""
    text = """<ir_version: 8, opset_import: ["" : 18]>
        m (float[N] a, float[M] b) => (float[K] y) {
            zero = Constant<value_ints = [0]>() n = Shape(a) k = Shape(b) end = Mul(n, k)
            one = Constant<value_floats = [1.0]>()
            a1 = Unsqueeze(a, zero) a2 = MatMul(one, a1) a3 = Slice(a2, zero, end)
            b1 = Unsqueeze(b, zero) b2 = MatMul(one, b1) b3 = Slice(b2, zero, end)
            c = Add(a3, b3) d = ReduceMax(w) y = Add(c, d) }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(count, weight, "f"), "w"))
    folder.mkdir(exist_ok=True)
    (folder / "weights").write_bytes(b"")
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)


FATES = {
    "removed": lambda folder, count: shutil.rmtree(folder),
    "moved": lambda folder, count: folder.rename(folder.with_name("elsewhere")),
    "overwritten": lambda folder, count: save(folder, 20, count),
    "emptied": lambda folder, count: (folder / "m.onnx").write_bytes(b""),
    "removed with the cache": lambda folder, count: shutil.rmtree(folder.parent),
}


@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize(
    ("count", "cache"),
    [(1, "cache"), (300_000, "cache"), (300_000, "file/cache")],
    ids=["small", "large", "uncached"],
)
def test_a_variant_is_of_the_model_that_was_loaded(fate, count, cache, tmp_path, monkeypatch):
    if fate == "removed with the cache" and os.name != "posix":
        pytest.skip("a file that is mapped cannot be removed")
    (tmp_path / "file").touch()
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / cache))
    save(folder := tmp_path / "model", 10, count)
    models = [oarlock.load(folder) for _ in range(2)]
    FATES[fate](folder, count)
    assert models[0]([1, 2], [3]).tolist() == models[1]([3], [1, 2]).tolist() == [14, 15]


@pytest.mark.parametrize("count", [1, 300_000])
def test_so_is_a_variant_of_its_pickle(count, tmp_path):
    save(folder := tmp_path / "model", 10, count)
    pickled = pickle.dumps(oarlock.load(folder))
    shutil.rmtree(folder)
    assert len(pickled) < 5000
    assert pickle.loads(pickled)([1, 2], [3]).tolist() == [14, 15]


def test_a_copy_pushes_no_code_out_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", "3MB")
    monkeypatch.setattr(disk_cache, "_bytes_until_trim", 0)
    for name in "ab":
        disk_cache.store(name, bytes(1 << 20))
    save(folder := tmp_path / "model", 10, 300_000)
    model = oarlock.load(folder)
    shutil.rmtree(folder)
    assert model([1, 2], [3]).tolist() == [14, 15]
    assert all(disk_cache.load(name) is not None for name in "ab")


@pytest.mark.parametrize("damage", [lambda data: bytes(len(data)), lambda data: data[:-4] + b"junk"])
def test_a_damaged_copy_is_not_used(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path))
    save(folder := tmp_path / "model", 10, 300_000)
    oarlock.load(folder)
    copy = max((tmp_path / "code").iterdir(), key=lambda entry: entry.stat().st_size)
    copy.write_bytes(damage(copy.read_bytes()))
    model = oarlock.load(folder)
    assert model([1, 2], [3]).tolist() == [14, 15]
    shutil.rmtree(folder)
    with pytest.raises(ModelFileError, match="changed since it was loaded"):
        model([3], [1, 2])
