"""Files that are damaged, hostile or spread over several files get a clear error, or work."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import oarlock
from oarlock import ir
from oarlock.errors import ModelFileError, OarlockError, Unsupported
from oarlock.frontends.onnx import read, supported_ops, translate
from tests.onnx_frontend.conformance import cases
from tests.onnx_frontend.harness import parse
from tests.systems import HAS_LINKS, with_links

WEIGHTS = np.arange(6, dtype=np.float32)


def scaling():
    model = parse("g (float[6] x) => (float[6] y) { y = Mul (x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model


def save_with_external_data(path, location, offset=0, length=WEIGHTS.nbytes):
    model = scaling()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset, length)
    model.graph.initializer[0].ClearField("raw_data")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def weights_of(graph):
    return ir.interpret(graph, [np.ones(6, np.float32)])[0]


LOCATIONS = {  # as the model writes it, and the file
    "weights.bin": "weights.bin",
    "./权重 1.data": "权重 1.data",
    "data/weights": "data/weights",
    ".\\data\\weights": "data/weights",
    "._weights": "._weights",
}


@pytest.mark.parametrize("location", LOCATIONS)
def test_external_data_is_read_from_the_models_folder_and_anew_when_it_changes(location, tmp_path):
    path = save_with_external_data(tmp_path / "模型 a" / "MODEL.ONNX", location)
    file = path.parent / LOCATIONS[location]
    file.parent.mkdir(exist_ok=True)
    for weights in WEIGHTS, -WEIGHTS:
        weights.tofile(file)
        np.testing.assert_array_equal(oarlock.load(path.parent)([1] * 6), weights)


def test_external_data_may_have_a_second_hard_link(tmp_path):
    path = save_with_external_data(tmp_path / "model" / "model.onnx", "weights")
    WEIGHTS.tofile(tmp_path / "backup")
    path.with_name("weights").hardlink_to(tmp_path / "backup")
    np.testing.assert_array_equal(weights_of(read(path)), WEIGHTS)


def test_external_data_without_a_length_is_as_long_as_its_tensor(tmp_path):
    path = save_with_external_data(tmp_path / "model.onnx", "weights", offset=3, length=None)
    path.with_name("weights").write_bytes(b"abc" + WEIGHTS.tobytes() + b"the next tensor")
    np.testing.assert_array_equal(weights_of(read(path)), WEIGHTS)


@pytest.mark.parametrize(("offset", "length"), [(-4, 24), (0, 20), (0, 2**62), (2**62, 24)])
def test_a_range_that_is_not_the_tensors_is_refused(offset, length, tmp_path):
    path = save_with_external_data(tmp_path / "model.onnx", "weights", offset, length)
    WEIGHTS.tofile(path.with_name("weights"))
    with pytest.raises(ModelFileError, match="'w' cannot be read"):
        read(path)


def test_a_model_is_known_by_its_contents_where_its_name_says_nothing(tmp_path):
    (tmp_path / "download").write_bytes(scaling().SerializeToString())
    np.testing.assert_array_equal(oarlock.load(tmp_path / "download")([1] * 6), WEIGHTS)


OWN, OTHER = "hub/models--me--net/blobs", "hub/models--you--net/blobs"
SHARED = [f"hub/blobs/{digit * 2}/{digit * 64}" for digit in "ab"]
CACHES = {  # where the model and its data really are, and whether that is allowed
    "both in the repository": (f"{OWN}/1", f"{OWN}/2", True),
    "both shared": (*SHARED, True),
    "shared data": (f"{OWN}/1", SHARED[1], True),
    "a shared model": (SHARED[0], f"{OWN}/2", True),
    "data of another repository": (SHARED[0], f"{OTHER}/2", False),
    "another file of the cache": (f"{OWN}/1", "hub/blobs/aa/token", False),
    "a file beside the cache": (SHARED[0], "token", False),
    "data of another cache": (SHARED[0], f"other/{SHARED[1]}", False),
    "a model that is in no cache": ("hub/some/folder/model", SHARED[1], False),
}


@pytest.mark.parametrize("name", CACHES)
@with_links
def test_links_of_a_hub_cache_are_followed_and_no_others(name, tmp_path):
    model, data, is_allowed = CACHES[name]
    snapshot = tmp_path / "hub/models--me--net/snapshots/0123/onnx"
    for folder in snapshot, tmp_path / OWN, (tmp_path / data).parent:
        folder.mkdir(parents=True, exist_ok=True)
    save_with_external_data(tmp_path / model, "model.data")
    WEIGHTS.tofile(tmp_path / data)
    for file, real in ("model.onnx", model), ("model.data", data):
        (tmp_path / OWN / file).symlink_to(tmp_path / real)
        (snapshot / file).symlink_to(f"../../../blobs/{file}")
    with contextlib.nullcontext() if is_allowed else pytest.raises(ModelFileError, match="lies outside"):
        np.testing.assert_array_equal(oarlock.load(snapshot)([1] * 6), WEIGHTS)


@with_links
def test_links_to_the_models_real_folder_are_followed(tmp_path):
    blob = save_with_external_data(tmp_path / "blobs" / "a1", "model.data")
    WEIGHTS.tofile(blob.with_name("b2"))
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.onnx").symlink_to(blob)
    (tmp_path / "model/model.data").symlink_to(blob.with_name("b2"))
    np.testing.assert_array_equal(weights_of(read(tmp_path / "model/model.onnx")), WEIGHTS)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../outside", "outside"),
        ("{}/outside", "outside"),
        ("..\\outside", "outside"),
        ("C:\\outside", "outside"),
        ("link", "outside"),
        ("up/outside", "outside"),
        ("pointer", "a Git LFS pointer"),
        ("page", "an HTML"),
        ("", "missing"),
        ("gone", "missing"),
        ("short", "cannot be read"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, location, message):
    path = save_with_external_data(tmp_path / "model" / "model.onnx", location.format(tmp_path))
    WEIGHTS.tofile(tmp_path / "outside")
    WEIGHTS[:2].tofile(path.with_name("short"))
    if HAS_LINKS:
        path.with_name("link").symlink_to(tmp_path / "outside")
        path.with_name("up").symlink_to(tmp_path)
    elif location.startswith(("link", "up")):
        pytest.skip("needs symbolic links")
    path.with_name("pointer").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 24\n"
    )
    path.with_name("page").write_text("<!DOCTYPE html><html><body>404 Not Found</body></html>")
    with pytest.raises(ModelFileError, match=f"(lies|is|'w') {message}"):
        oarlock.load(path)


def test_metadata_and_names_are_kept():
    model = scaling()
    helper.set_model_props(model, {"character": "甲\n乙"})
    graph = translate(model)
    assert (graph.metadata, graph.input_names, graph.output_names) == (
        {"character": "甲\n乙"},
        ("x",),
        ("y",),
    )


def test_nodes_know_their_place_in_the_file():
    assert translate(scaling()).outputs[0].node.where == "g, node 0, Mul"


def test_a_sparse_initializer_is_filled_in():
    model = scaling()
    del model.graph.initializer[:]
    values, indices = numpy_helper.from_array(WEIGHTS[1:], "w"), numpy_helper.from_array(np.arange(1, 6))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [6]))
    np.testing.assert_array_equal(weights_of(translate(model)), WEIGHTS)


def test_one_error_lists_every_missing_op():
    text = """g (float[2, 2] x, bool c) => (float y) {
        a = mine.Frob (x)  b = mine.Frob (a)
        y = If (c) <
            then_branch = t () => (float p) { p = ImageDecoder (b) },
            else_branch = e () => (float q) { q = Nope (b) }>
    }"""
    with pytest.raises(Unsupported, match=r"ImageDecoder, Nope, mine.Frob \(2 uses\)"):
        translate(parse(text, domains=["mine"]))
    assert {"Conv", "Attention"} <= set(supported_ops()) - {"ImageDecoder"}


def doubling_functions(depth):
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    calls = (
        f"{header} F{i} (a) => (c) {{ b = local.F{i + 1} (a)  c = local.F{i + 1} (b) }}" for i in range(depth)
    )
    last = f"{header} F{depth} (a) => (b) {{ b = Neg (a) }}"
    return " ".join([one_node("y = local.F0 (x)"), *calls, last])


def one_node(node, shape="[2, 3]"):
    return f"g (float{shape} x) => (float y) {{ {node} }}"


def chain(start, step, end, length=200):
    steps = (step.format(before=f"t{i}", after=f"t{i + 1}") for i in range(length))
    return one_node(" ".join([start, *steps, f"y = {end} (t{length})"]), "[n]")


def ones(count):
    return f"n = Constant <value_ints = [{count}]> ()  s = ConstantOfShape <value = int64[1] {{1}}> (n) "


REFUSED = {
    "a size squared 200 times": (
        chain("t0 = Shape (x)", "{after} = Mul ({before}, {before})", "ConstantOfShape"),
        "too involved",
    ),
    "a size squared and halved 200 times": (
        chain(
            "two = Constant <value_ints = [2]> ()  t0 = Shape (x)",
            "{after}_2 = Mul ({before}, {before})  {after} = Div ({after}_2, two)",
            "ConstantOfShape",
        ),
        "too involved",
    ),
    "a hundred axes": (one_node(ones(100) + "y = ConstantOfShape (s)"), "more than 32 axes"),
    "billions of axes": (one_node(ones(2**33) + "y = ConstantOfShape (s)"), "at most 4096"),
    "a billion calls": (doubling_functions(30), "over 1000000 nodes"),
    "a function that calls itself": (
        one_node("y = local.F (x)")
        + '<domain: "local", opset_import: ["local" : 1]> F (a) => (b) { b = local.F (a) }',
        "nested more than",
    ),
    "a cycle": (one_node("a = Neg (y)  y = Neg (a)"), "depends on its own result"),
    "an undefined name": (one_node("y = Neg (z)"), "node 0, Neg\n  nothing defines 'z'"),
    "an absurd input": (one_node("y = Neg (x)", "[4000000000, 4000000000]"), "no memory can hold"),
    "an unknown attribute": (one_node("y = Relu <leak = 1.0> (x)"), "leak"),
    "a missing operand": (one_node("y = Add (x)"), "B is required"),
    "a missing operand of a standard function": (one_node("y = Selu ()"), "input size 0"),
    "shapes that do not fit": (one_node("y = MatMul (x, x)"), "inner sizes differ"),
    "a string": (one_node("y = Cast <to = 8> (x)"), "STRING"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_its_cause(name):
    text, message = REFUSED[name]
    with pytest.raises(OarlockError, match=message):
        translate(parse(text, domains=["local"]))


def test_a_newer_opset_is_refused():
    with pytest.raises(Unsupported, match="opset 99 is too new"):
        translate(parse(one_node("y = Neg (x)"), opset=99))


def test_a_tensor_larger_than_its_data_is_refused():
    model = scaling()
    model.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(ModelFileError, match="'w' cannot be read"):
        translate(model)


def test_every_cut_of_a_file_is_refused(tmp_path):
    data, path = scaling().SerializeToString(), tmp_path / "model.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(OarlockError):
            read(path)


@pytest.mark.parametrize("rounds", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_damaged_files_load_or_raise_our_error(tmp_path, rng, rounds):
    path = tmp_path / "model.onnx"
    for case in [case for name, case in cases().items() if "expanded" not in name] * rounds:
        data = np.frombuffer(case.model.SerializeToString(), np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.choice([0, 1, 2, 3, 7, 127, 255], 2)
        path.write_bytes(data)
        with contextlib.suppress(OarlockError):
            ir.verify(read(path))
