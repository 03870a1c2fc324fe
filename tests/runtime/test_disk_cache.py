"""Whatever is wrong with the cache costs time only."""

import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import oarlock
from oarlock.backends.cpu.isa import host_isas
from oarlock.driver import disk_cache
from oarlock.errors import ModelFileError
from tests.runtime.models import in_new_process
from tests.systems import on_posix

X = np.float32([[1, 2, 3]])


def save(path, scale=2, body="y = Mul(x, scale)"):
    text = f"""<ir_version: 8, opset_import: ["" : 18]>
        scaled (float[N, 3] x) => (float[A, B] y)
        <float[3] scale = {{{scale}, {scale}, {scale}}}> {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / "a cache 缓存"))
    return disk_cache.folder()


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "my 模型.onnx")


def load_and_check(file, scale=2):
    """How many kernels had to be compiled."""
    compiled = []
    model = oarlock.load(file, progress=lambda done, total: compiled.append(done))
    np.testing.assert_array_equal(model(X), X * scale)
    return len(compiled)


def start(path):
    y = oarlock.load(path)(np.float32([[1, 2, 3]]))
    compiler = {"google.protobuf", "onnx", "oarlock.passes", "oarlock.backends.cpu.backend"}
    print(y.tolist(), "cold" if compiler & set(sys.modules) else "warm")


def test_a_second_start_imports_no_compiler_even_with_host_steps(cache, tmp_path):
    path = save(tmp_path / "model.onnx", body="at = NonZero(x) t = Cast<to = 1>(at) y = Mul(t, scale)")
    results = [in_new_process(start, str(path)) for _ in range(2)]
    assert results == [f"[[0.0, 0.0, 0.0], [0.0, 2.0, 4.0]] {how}" for how in ("cold", "warm")]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "half written": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "another entry's contents": lambda path: (disk_cache.store("x", b"y"), path.with_stem("x").replace(path)),
    "a folder in its place": lambda path: (path.unlink(), path.mkdir()),
}
if os.name == "posix":
    DAMAGE["grown huge"] = lambda path: os.truncate(path, 1 << 36)  # Windows would write it all
    DAMAGE["writable by others"] = lambda path: path.chmod(0o666)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again(damage, cache, file):
    assert load_and_check(file) > 0
    assert load_and_check(file) == 0
    for entry in list(cache.iterdir()):
        DAMAGE[damage](entry)
    assert load_and_check(file) > 0


def refuse(errno):
    def refused(*arguments, **options):
        raise OSError(errno, os.strerror(errno))

    return refused


def test_a_read_only_cache_is_still_read(cache, file, tmp_path, monkeypatch):
    load_and_check(file)
    for function in ("mkdir", "utime", "unlink"):  # permissions would not stop root
        monkeypatch.setattr(os, function, refuse(30))
    monkeypatch.setattr(disk_cache, "draft", refuse(30))
    assert load_and_check(file) == 0
    load_and_check(save(tmp_path / "other.onnx", 3), 3)


def start_on_a_full_disk(path):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    assert oarlock.load(path)(np.float32([[1, 2, 3]])).tolist() == [[2, 4, 6]]


@on_posix
def test_a_full_cache_is_left_without_half_written_files(cache, file):
    in_new_process(start_on_a_full_disk, str(file), PYTHONDONTWRITEBYTECODE="1")
    assert not list(cache.iterdir())


def test_a_cache_that_cannot_be_made_is_done_without(file, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(file / "below a file"))
    assert load_and_check(file) > 0


@on_posix
def test_the_cache_is_private_and_an_open_one_is_not_trusted(cache, file):
    load_and_check(file)
    assert not any(path.stat().st_mode & 0o077 for path in [cache, *cache.iterdir()])
    cache.chmod(0o777)
    assert load_and_check(file) > 0


def test_code_for_another_processor_is_not_used(cache, file, monkeypatch):
    for isa in host_isas():
        monkeypatch.setenv("OARLOCK_ISA", isa.name)
        assert load_and_check(file) > 0


def test_new_weights_under_the_same_name_and_date_are_noticed(cache, file):
    load_and_check(file)
    before = file.stat()
    os.utime(save(file, 5), ns=(before.st_atime_ns, before.st_mtime_ns))
    load_and_check(file, 5)


def test_a_pickle_never_becomes_another_model(cache, file):
    pickled = pickle.dumps(oarlock.load(file))
    save(file, 5)
    np.testing.assert_array_equal(pickle.loads(pickled)(X), X * 2)
    shutil.rmtree(cache)
    with pytest.raises(ModelFileError, match="has changed since it was loaded"):
        pickle.loads(pickled)


def test_the_entries_unused_for_longest_make_room(cache, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", "3500")
    (cache / "not ours").write_bytes(bytes(9000))
    monkeypatch.setattr(disk_cache, "_bytes_until_trim", 0)
    for age, name in enumerate("abcde"):
        disk_cache.store(name, bytes(1000))
        os.utime(cache / f"{name}.oarlock", (age, age))
        disk_cache.load("a")
    assert sorted(path.stem for path in cache.iterdir()) == ["a", "d", "e", "not ours"]


def test_eight_processes_fill_it_at_once(cache, file):
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda _: in_new_process(start, str(file)), range(8)))
    assert all(result.startswith("[[2.0, 4.0, 6.0]]") for result in results)
    assert all(disk_cache.load(path.stem) is not None for path in cache.iterdir())
    assert load_and_check(file) == 0
