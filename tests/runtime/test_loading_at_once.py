"""Any number of threads may load a model, or need a variant, at once. Each is compiled once."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import oarlock
from benchmarks import zoo
from oarlock import ops
from oarlock.driver import once, pipeline
from oarlock.errors import InputError, Unsupported
from tests.runtime import families
from tests.runtime.models import graph_of, in_new_process
from tests.systems import on_posix

THREADS = 6
PATIENCE_SECONDS = 120


def at_once(task):
    """What each thread returned or raised."""
    with ThreadPoolExecutor(THREADS) as threads:
        futures = [threads.submit(task, i) for i in range(THREADS)]
        return [future.exception() or future.result() for future in futures]


class Compilations(list):
    """The fixed lengths of each compilation. Once gathered, none starts until all the threads have come."""

    def __init__(self, monkeypatch):
        self.patch, self.before, compile_ = monkeypatch.setattr, lambda: None, pipeline._compile

        def spy(source, options, values, lengths, progress):
            self.append(lengths)
            self.before()
            return compile_(source, options, values, lengths, progress)

        self.patch(pipeline, "_compile", spy)

    def gather(self):
        arrived, everyone = set(), threading.Event()

        class Attempts(dict):
            def setdefault(self, key, default):
                attempt = super().setdefault(key, default)
                arrived.add(threading.get_ident())
                if len(arrived) == THREADS:
                    everyone.set()
                return attempt

        self.clear()
        self.patch(once, "_attempts", Attempts())
        self.before = lambda: everyone.wait(PATIENCE_SECONDS)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    (tmp_path / "no folder").touch()
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / "no folder"))  # so that no thread finds it there
    return Compilations(monkeypatch)


def save(path, body):
    path.parent.mkdir(exist_ok=True)
    text = f'<ir_version: 8, opset_import: ["" : 18]> m (float[N] a, int64[1] b) => (float[M] y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def test_copies_of_a_model_are_compiled_once(compilations, tmp_path):
    paths = [save(tmp_path / str(i) / "m.onnx", "y = Neg(a)") for i in range(THREADS)]
    compilations.gather()
    assert at_once(lambda i: oarlock.load(paths[i])([i], [0]).item()) == [-i for i in range(THREADS)]
    assert len(compilations) == 1


def test_a_graph_is_compiled_once(compilations):
    graph = graph_of(lambda x: x + 1, x=[None])
    compilations.gather()
    assert at_once(lambda i: oarlock.compile(graph)([i]).item()) == [i + 1 for i in range(THREADS)]
    assert len(compilations) == 1


def test_a_variant_for_a_shape_is_compiled_once(compilations):
    model = oarlock.compile(graph_of(lambda a, b: ops.Elementwise("add")(a, b), a=[None], b=[None]))
    compilations.gather()
    assert at_once(lambda i: model([1, 2], [i]).tolist()) == [[1 + i, 2 + i] for i in range(THREADS)]
    assert compilations == [{"a": (None,), "b": (1,)}]


def test_a_variant_for_some_contents_is_compiled_once(compilations, tmp_path):
    model = oarlock.load(save(tmp_path / "m.onnx", "y = ReduceSum(a, b)"))
    compilations.gather()
    assert at_once(lambda i: model([1, i], [0]).item()) == [1 + i for i in range(THREADS)]
    assert len(compilations) == 1


def test_a_refused_model_is_read_once_and_all_hear_why(compilations, tmp_path):
    path = save(tmp_path / "m.onnx", "y = Relu <leak = 1.0> (a)")
    compilations.gather()
    errors = at_once(lambda i: oarlock.load(path))
    assert all(isinstance(error, Unsupported) and "leak" in str(error) for error in errors)
    assert len(compilations) == 1


def test_a_refused_variant_is_read_once_and_all_hear_why(compilations, tmp_path):
    model = oarlock.load(save(tmp_path / "m.onnx", "y = ReduceSum(a, b)"))
    compilations.gather()
    errors = at_once(lambda i: model([1, i], [7]))
    assert all(isinstance(error, InputError) and "axis 7" in str(error) for error in errors)
    assert len(compilations) == 1


def test_when_the_compiling_thread_is_interrupted_another_takes_over(compilations):
    graph = graph_of(lambda x: x + 1, x=[None])
    compilations.gather()
    wait = compilations.before

    def interrupt_the_first():
        if wait() and len(compilations) == 1:
            raise KeyboardInterrupt

    compilations.before = interrupt_the_first
    outcomes = [type(outcome).__name__ for outcome in at_once(lambda i: oarlock.compile(graph))]
    assert sorted(outcomes) == ["KeyboardInterrupt"] + ["Model"] * (THREADS - 1)
    assert len(compilations) == 2


def test_different_variants_do_not_wait_for_each_other(compilations):
    def total(x, *ys):
        return sum(ys, x)

    model = oarlock.compile(graph_of(total, **{f"x{i}": [None] for i in range(THREADS)}))
    meeting, met = threading.Barrier(THREADS, timeout=PATIENCE_SECONDS), threading.local()
    compilations.before = lambda: vars(met) or vars(met).update(place=meeting.wait())
    results = at_once(lambda i: model(*(np.ones(1 if j == i else 2, "f") for j in range(THREADS))).tolist())
    assert results == [[THREADS] * 2] * THREADS


def load_in_threads(paths, shape):
    """In a new process, where the threads also meet in the imports that are put off."""
    import sys
    from concurrent.futures import ThreadPoolExecutor

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(len(paths)) as threads:
        print(len([*threads.map(lambda path: oarlock.load(path)(np.ones(shape, "f")), paths)]))


def test_different_models_load_at_once_with_and_without_the_cache(tmp_path):
    chosen = families.slices, families.strided_slices, families.filters, families.branches
    paths = [str(tmp_path / f"{family.__name__}.onnx") for family in chosen]
    for family, path in zip(chosen, paths):
        families.write(family, 5, path)
    for _ in range(2):
        assert in_new_process(load_in_threads, paths * 2, 30, OARLOCK_CACHE_DIR=str(tmp_path)) == "8"


@pytest.mark.slow
@pytest.mark.parametrize("are_alike", [True, False])
def test_six_threads_load_uncached_copies_of_a_detector(are_alike, tmp_path):
    folders = [shutil.copytree(zoo.path("v4-det"), tmp_path / str(i)) for i in range(THREADS)]
    for folder in [] if are_alike else folders:  # a file's name is part of the model's key
        for file in list(folder.iterdir()):
            file.rename(file.with_name(folder.name + file.name))
    arguments = list(map(str, folders)), (1, 3, 32, 32)
    assert in_new_process(load_in_threads, *arguments, timeout=900, OARLOCK_CACHE_DIR=str(tmp_path)) == "6"


def fork_while_compiling(path):
    import signal
    import threading

    started, forked = threading.Event(), threading.Event()

    def pause(done, total):
        started.set()
        forked.wait()

    threading.Thread(target=lambda: oarlock.load(path, progress=pause)).start()
    for moment in (lambda: None, started.wait):  # amid its imports, then amid its compilation
        moment()
        if (child := os.fork()) == 0:
            signal.alarm(100)
            os.environ["OARLOCK_CACHE_DIR"] += "/child"
            os._exit(int(oarlock.load(path)([1], [0])[0] != -1))
        print(os.waitpid(child, 0)[1])
    forked.set()


@on_posix
def test_a_child_of_fork_loads_what_another_thread_was_compiling(tmp_path):
    path = str(save(tmp_path / "m.onnx", "y = Neg(a)"))
    assert in_new_process(fork_while_compiling, path, OARLOCK_CACHE_DIR=str(tmp_path)).split() == ["0", "0"]
