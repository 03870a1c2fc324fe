"""An exported model, through its Python package, gives what `load` gives and refuses what that refuses."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import oarlock
from oarlock.backends.cpu.isa import host_isas
from oarlock.cli import main
from oarlock.errors import OarlockError, Unsupported
from tests.exporting.support import LEAST, UPSCALER, assert_same, exported, imported, needs_cc, saved
from tests.onnx_frontend.harness import parse

pytestmark = needs_cc

#: A loop, a branch, suppression, a size from data, indices, and outputs that share a block.
VARIED = """varied (float[n, 4] boxes, float[m] scores, int64 trips, int64[k] picks, float[t, 2] past)
    => (float[m] doubled, float[?, m] history, int64[?, 3] kept, float[k] picked, float[n] sums,
        float[?] chosen, float[?, 2] a, float[?, 2] b, float[?, 2] c, float[?, 2] d)
    <int64[1] first = {0}, int64[2] front = {0, 1}, int64[1] last = {1}, int64[1] most = {9},
     float[1] half = {0.5}, bool yes = {1}, int64 two = {2}, float[1, 2] row = {1, 2}> {
    doubled, history = Loop(trips, yes, scores) <body = twice (int64 i, bool on, float[m] x)
        => (bool still, float[m] y, float[m] z) { still = Identity(on)  y = Add(x, x)  z = Neg(x) }>
    all_boxes = Unsqueeze(boxes, first)
    all_scores = Unsqueeze(scores, front)
    kept = NonMaxSuppression(all_boxes, all_scores, most, half)
    picked = Gather(scores, picks)
    sums = ReduceSum<keepdims = 0>(boxes, last)
    is_long = Greater(trips, two)
    chosen = If(is_long) <then_branch = one () => (float[?] p) { p = Neg(scores) },
        else_branch = other () => (float[?] q) { q = Concat<axis = 0>(scores, scores) }>
    a = Concat<axis = 0>(past, row)
    b = Neg(a)
    c = Add(a, a)
    d = Mul(a, a)
}"""
QUANTIZED = """quantized (float[n, 8] x) => (float[n, 2] y)
    <float scale = {0.02}, uint8 zero = {128},
     int8[8, 2] w = {1, -2, 3, 4, -5, 6, 7, 8, 9, -10, 11, 12, 13, 1, 2, 3}> {
    q = QuantizeLinear(x, scale, zero)
    sums = MatMulInteger(q, w, zero)
    y = Cast<to = 1>(sums)
}"""


def feeds(n=6, trips=3, picks=(0, 2), seed=0):
    rng = np.random.default_rng(seed)
    arrays = dict(boxes=rng.random((n, 4), "f"), scores=rng.random(n, "f"), past=rng.random((trips, 2), "f"))
    return arrays | dict(trips=np.array(trips, np.int64), picks=np.array(picks, np.int64))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(VARIED, tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def package(path, tmp_path_factory):
    return exported(path, tmp_path_factory.mktemp("exports") / "varied")


@pytest.fixture(scope="module")
def model(package):
    return package.load()


@pytest.fixture(scope="module")
def loaded(path):
    return oarlock.load(path)


def test_it_describes_itself_as_load_does(model, loaded):
    for ours, theirs in zip(model.inputs + model.outputs, loaded.inputs + loaded.outputs, strict=True):
        assert (ours.name, ours.dtype) == (theirs.name, theirs.dtype)
        assert [n for n in ours.shape if type(n) is int] == [n for n in theirs.shape if type(n) is int]
    assert (model.inputs[0].shape, model.instruction_set) == (("n", 4), LEAST)


def test_outputs_stay_as_they_are_through_later_runs_and_after_the_model_is_gone(package, loaded):
    model, cases = package.load(), [feeds(3 + 7 * (i % 9), i % 5, seed=i) for i in range(150)]
    kept = [model.run(case) for case in cases for _ in range(2)][1::2]
    del model
    for outputs, case in zip(kept, cases):
        assert_same(outputs, loaded.run(case))


def test_threads_may_run_it_at_once(model, loaded):
    cases = [feeds(3 + 50 * (i % 7), i % 4, seed=i) for i in range(200)]
    with ThreadPoolExecutor(6) as pool:
        for outputs, case in zip(pool.map(model.run, cases), cases):
            assert_same(outputs, loaded.run(case))


def test_arrays_need_not_be_contiguous_aligned_or_native(model, loaded):
    plain = feeds()
    odd = dict(boxes=np.asfortranarray(plain["boxes"]), past=plain["past"].astype(">f4"))
    odd["scores"] = np.frombuffer(b"." + plain["scores"].tobytes(), "f", offset=1)
    assert_same(model.run(plain | odd), loaded.run(plain))


BAD_FEEDS = {
    "a length": (
        dict(boxes=np.zeros((6, 5), "f")),
        r"'boxes' must have shape \[n, 4\]: on axis 1, 5 is not 4",
    ),
    "a rank": (dict(boxes=np.zeros(4, "f")), "'boxes' must have rank 2, not 1"),
    "a dtype": (dict(boxes=np.zeros((6, 4))), "'boxes' must be float32, not float64"),
    "a name": (dict(box=np.zeros(1)), "just these inputs"),
    "an index": (dict(picks=np.array([6], np.int64)), "Gather.*an index is out of range"),
    "a guard": (
        dict(scores=np.zeros(5, "f")),
        "cannot take these sizes.*NonMaxSuppression.*[56] is not [56]",
    ),
}


@pytest.mark.parametrize("case", BAD_FEEDS)
def test_a_bad_input_is_explained_and_harms_no_later_run(case, package, model, loaded):
    changes, message = BAD_FEEDS[case]
    with pytest.raises(package.Error, match=message):
        model.run(feeds() | changes)
    assert_same(model.run(feeds()), loaded.run(feeds()))


def test_too_large_a_result_is_an_error(tmp_path):
    text = "f (int64[1] n) => (float[?] y) { y = ConstantOfShape<value = float[1] {1}>(n) }"
    model = (package := exported(saved(text, tmp_path), tmp_path / "ones")).load()
    with pytest.raises(package.Error, match="more memory than the process may have"):
        model(np.array([1 << 50], np.int64))
    assert model(np.array([3], np.int64)).tolist() == [1, 1, 1]


def test_a_small_output_does_not_keep_the_memory_of_a_large_one(tmp_path):
    model = exported(
        saved("f (float[n] x) => (float[n] y) { y = Neg(x) }", tmp_path), tmp_path / "neg"
    ).load()
    large, kept, before = np.ones(1 << 20, "f"), [], psutil.Process().memory_info().rss
    for _ in range(30):
        model(large)
        kept.append(model(large[:3]))
    assert psutil.Process().memory_info().rss - before < 10 * large.nbytes
    assert (np.array(kept) == -1).all()


def test_a_length_that_broadcasts_can_be_fixed_at_export(tmp_path):
    path, x = (
        saved("f (float[n] a, float[m, 3] b) => (float[m, 3] y) { y = Add(a, b) }", tmp_path),
        np.ones((2, 3), "f"),
    )
    with pytest.raises(SystemExit, match="^0$"):
        main(
            [
                "export",
                str(path),
                "-o",
                str(tmp_path / "fixed"),
                "--isa",
                LEAST,
                "--shape=a=1",
                "--shape=b=?x3",
            ]
        )
    model = imported(tmp_path / "fixed").load()
    assert [port.shape for port in model.inputs] == [(1,), ("m", 3)]
    np.testing.assert_array_equal(model(x[0, :1], x), x + 1)


def test_every_dtype_passes_through_and_an_output_may_be_an_input_or_a_constant(tmp_path):
    types = "float uint8 int8 uint16 int16 int32 int64 bool float16 double uint32 uint64 bfloat16".split()
    ports = ", ".join(f"{type_}[n] x{i}" for i, type_ in enumerate(types))
    path = saved(f"f ({ports}) => ({ports}, float c, float c) <float c = {{7}}> {{}}", tmp_path)
    model, loaded = exported(path, tmp_path / "identity").load(), oarlock.load(path)
    for n in 0, 5:
        arrays = [np.arange(n).astype(port.dtype) for port in loaded.inputs]
        outputs = model.run(arrays)
        assert [y.tobytes() for y in outputs] == [y.tobytes() for y in loaded.run(arrays)]
        assert not any(map(np.shares_memory, arrays, outputs))


def test_random_numbers_are_new_in_each_run(tmp_path):
    path = saved("f () => (float[9] y) { y = RandomUniform<shape = [9]>() }", tmp_path)
    package = exported(path, tmp_path / "dice")
    assert len({model().tobytes() for model in (package.load(), package.load()) for _ in range(3)}) == 6


def test_every_instruction_set_that_this_machine_runs_is_exact_on_integers(tmp_path, monkeypatch, rng):
    path, x = saved(QUANTIZED, tmp_path), rng.standard_normal((5, 8), "f")
    held = oarlock.export(path, tmp_path / "bytes").code_bytes
    package, expected, used = imported(tmp_path / "bytes"), oarlock.load(path)(x), []
    best = package.load().instruction_set
    for isa in held:
        monkeypatch.setenv("OARLOCK_ISA", isa)
        try:
            np.testing.assert_array_equal(package.load()(x), expected)
            used.append(isa)
        except package.Error as error:
            assert f"It holds: {' '.join(held)}" in str(error)
    assert best == used[0] and {isa.name for isa in host_isas()} <= set(used)
    assert {"avx-vnni", "neon-dot"} & set(held)


def test_a_recipe_is_followed(tmp_path, rng):
    recipe, x = (
        Path(__file__).parents[1] / "quantized/upscaler_recipe_1.json",
        rng.random((1, 3, 20, 24), "f"),
    )
    model = exported(UPSCALER, tmp_path / "upscaler", recipe, isas=()).load()
    assert_same([model(x)], [oarlock.load(UPSCALER, precision=recipe)(x)], 1e-6)


def test_names_stay_text(tmp_path):
    name = 'x"; */ #include <a>\n$name %s \\00 @kernel( ../文'
    source = parse("f (float[n] x) => (float[n] y) { y = Neg(x) }")
    source.graph.input[0].name = source.graph.node[0].input[0] = source.graph.node[0].name = name
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    onnx.helper.set_model_props(source, {name: name * 2000, "empty": ""})
    onnx.save(source, tmp_path / "model.onnx")
    model = (package := exported(tmp_path / "model.onnx", tmp_path / "named")).load()
    assert model.metadata == {name: name * 2000, "empty": ""}
    assert model.run({name: np.ones(2, "f")})[0].tolist() == [-1, -1]
    with pytest.raises(package.Error, match="%s"):
        model(np.ones((), "f"))
    assert "文" not in "".join(
        (tmp_path / "named" / file).read_text("utf-8") for file in ("named.h", "__init__.py")
    )


def _flipped(contents, at):
    return contents[:at] + bytes([contents[at] ^ 2]) + contents[at + 1 :]


DAMAGE = {
    "empty": (lambda contents: b"", "is not a file of exported weights"),
    "foreign": (lambda contents: bytes(len(contents)), "is not a file of exported weights"),
    "a later version": (lambda contents: _flipped(contents, 8), "has version 3, and the library reads 1"),
    "another model's": (lambda contents: _flipped(contents, 30), "belongs to another export"),
    "cut short": (lambda contents: contents[:-1], "is damaged: it should have"),
    "too long": (lambda contents: contents + b"\0", "is damaged: it should have"),
    "one bit": (lambda contents: _flipped(contents, 64), "checksum is wrong"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damaged_weights_are_refused(case, package, tmp_path):
    damage, message = DAMAGE[case]
    (weights := tmp_path / "权重").write_bytes(
        damage(Path(package.__file__).with_name("varied.weights").read_bytes())
    )
    with pytest.raises(package.Error, match=f"权重 .*{message}"):
        package.load(weights=weights)


def test_a_long_message_is_cut(package):
    with pytest.raises(package.Error, match="^x{1023}$"):
        package.load(weights="x" * 5000)


REFUSED = {
    "axes as an input": (
        "f (float[2, 3] x, int64[1] a) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, a) }",
        "variant",
    ),
    "a sequence": ("f (seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", r"fixed rank.*\['x'\]"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_needs_the_compiler_at_run_time_is_refused(case, tmp_path):
    text, message = REFUSED[case]
    with pytest.raises(Unsupported, match=message):
        oarlock.export(saved(text, tmp_path), tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


MISTAKES = {
    "my-model": ({}, "a name in both C and Python"),
    "class": ({}, "a name in both C and Python"),
    "mine": ({}, "is a Python package, and no earlier export"),
    "file": ({}, "cannot be written"),
    "platform": (dict(platform="linux-arm"), "did you mean linux-arm64"),
    "name": (dict(shapes={"box": [1, 4]}), "did you mean boxes"),
    "rank": (dict(shapes={"boxes": [1]}), r"has shape \[n, 4\], which cannot be \[1\]"),
    "length": (dict(shapes={"boxes": [1, 5]}), "which cannot be"),
    "isa": (dict(isas=["mmx"]), "no instruction set 'mmx'"),
}


@pytest.mark.parametrize("folder", MISTAKES)
def test_a_mistake_in_the_options_is_explained(folder, path, tmp_path):
    (tmp_path / "mine").mkdir()
    for file in "mine/__init__.py", "file":
        (tmp_path / file).touch()
    options, message = MISTAKES[folder]
    with pytest.raises(OarlockError, match=message):
        oarlock.export(path, tmp_path / folder, **options)


def test_the_command_replaces_an_export_that_is_in_use(package, model, path, loaded, capsys):
    folder = Path(package.__file__).parent
    with pytest.raises(SystemExit, match="^0$"):
        main(["export", str(path), "-o", str(folder), "--isa", LEAST, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [*report["code_bytes"]] == [LEAST]
    assert {*report["file_bytes"]} == {file.name for file in folder.iterdir()} - {"__pycache__"}
    assert_same(model.run(feeds()), loaded.run(feeds()))


IN_ONE_PROCESS = """
import os, sys
import numpy as np
tasks = lambda: len(os.listdir("/proc/self/task"))
before, x = tasks(), np.ones((1, 3, 64, 64), "f")
import first, second
assert not {"oarlock", "llvmlite", "ml_dtypes"} & set(sys.modules)
a, b = first.load(), second.load()
y = a(x).copy()
assert (b(x) == y).all() and tasks() == before + a.threads - 1
if not (child := os.fork()):
    os._exit(not ((b(x) == y).all() and tasks() == a.threads))
assert os.waitpid(child, 0)[1] == 0
del a
assert (b(x) == y).all()
del b
while tasks() > before: pass
assert (second.load()(x) == y).all()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_models_share_their_threads_which_end_with_the_last_and_begin_again_after_fork(tmp_path):
    for name in "first", "second":
        oarlock.export(UPSCALER, tmp_path / name, isas=[LEAST])
    variables = os.environ | dict(OPENBLAS_NUM_THREADS="1")
    command = [sys.executable, "-W", "ignore", "-c", IN_ONE_PROCESS]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=120)
