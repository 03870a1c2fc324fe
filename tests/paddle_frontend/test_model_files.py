"""Finding a model's files, and what damaged ones do: a quick `OarlockError` that names the cause."""

import json
import shutil
import struct
import subprocess
import sys

import numpy as np
import onnx
import paddle
import pytest

import oarlock
from oarlock import frontends, ir
from oarlock.errors import ModelFileError, OarlockError
from oarlock.frontends.paddle.schema import ProgramDesc, TensorDesc
from tests.paddle_frontend.api_cases import IMAGE, evaluated, nested
from tests.paddle_frontend.oracle import FORMATS, assert_same, given, save_function
from tests.systems import on_posix, with_links

SUFFIX = {"legacy": ".pdmodel", "pir": ".json"}


def network(x):
    y = evaluated(lambda: paddle.nn.Conv2D(4, 3, 3))(x)
    return nested(paddle.nn.functional.relu(y).flatten(1)[:, :4] + 1)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """For each format: a folder with `inference.*`, the inputs, and Paddle's outputs."""
    folders = {format: tmp_path_factory.mktemp(format) for format in FORMATS}
    return {
        f: (folder, *save_function(network, [IMAGE], f, folder / "inference"))
        for f, folder in folders.items()
    }


class Copy:
    """A model that a test may rename or damage."""

    def __init__(self, originals, format, folder):
        source, self.arrays, self.expected = originals[format]
        self.format, self.folder = format, shutil.copytree(source, folder / "模型 folder")
        self.program = self.folder / f"inference{SUFFIX[format]}"
        self.parameters = self.folder / "inference.pdiparams"

    def read(self, path=None, parameters=None):
        return frontends.read(frontends.locate(path or self.folder, parameters))

    def assert_runs(self, path=None, parameters=None):
        assert_same(ir.interpret(self.read(path, parameters), list(self.arrays.values())), self.expected)


@pytest.fixture(params=FORMATS)
def model(request, originals, tmp_path):
    return Copy(originals, request.param, tmp_path)


@pytest.fixture
def legacy(originals, tmp_path):
    return Copy(originals, "legacy", tmp_path)


@pytest.fixture
def pir(originals, tmp_path):
    return Copy(originals, "pir", tmp_path)


def test_a_folder_either_file_or_the_prefix_names_the_model(model):
    for name in "config.json", "inference.yml", "inference.pdiparams.info", "._inference.pdmodel":
        (model.folder / name).write_text("{}")
    for path in model.folder, model.program, model.parameters, model.folder / "inference":
        assert frontends.locate(path).paths == [model.program, model.parameters]
    model.assert_runs(str(model.folder))


def test_the_parameters_may_have_another_name(model):
    model.assert_runs(model.program, model.parameters.rename(model.folder / "weights.bin"))


LAYOUTS = {  # the names of a legacy program and its parameters
    "PaddleX 1": ("__model__", "__params__"),
    "PaddleOCR 1": ("model", "params"),
    "Paddle Lite's sources": ("model", "weights"),
    "an early jit.save": ("__model__", "__variables__"),
    "a suffix on the program alone": ("model.pdmodel", "params"),
    "parameters named like a checkpoint": ("model.pdmodel", "params.pdparams"),
    "names of the user's own": ("det_program", "det_tensors.bin"),
    "upper case": ("INFERENCE.PDMODEL", "INFERENCE.PDIPARAMS"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_as_a_toolkit_wrote_it(layout, legacy):
    program, parameters = (legacy.folder / name for name in LAYOUTS[layout])
    legacy.program.rename(program)
    legacy.parameters.rename(parameters)
    for name in "CONFIG.JSON", "model.yml", "__variables.info__", f"._{program.name}", f"._{parameters.name}":
        (legacy.folder / name).write_text("{}")
    for path in legacy.folder, program, parameters:
        assert frontends.locate(path).paths == [program, parameters]
    legacy.assert_runs()


def test_a_program_is_known_by_its_contents_where_its_name_says_nothing(model):
    model.assert_runs(model.program.rename(model.folder / "inference.download"))


def test_a_program_never_takes_the_parameters_of_another(model):
    orphan = shutil.copy(model.program, model.program.with_stem("orphan"))
    with pytest.raises(ModelFileError, match="is missing"):
        model.read(orphan)
    model.program.unlink()
    with pytest.raises(ModelFileError, match="is missing"):
        model.read()


@with_links
def test_links_to_the_files_are_followed(model, tmp_path):
    for number, file in enumerate([model.program, model.parameters]):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    model.assert_runs()


def test_an_old_folder_that_was_cloned_without_git_lfs(tmp_path):
    for name in "model", "params":
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\r\n")
    with pytest.raises(ModelFileError, match="Git LFS pointer"):
        oarlock.load(tmp_path)


def test_parameters_in_folders_of_their_own_count_for_the_cache(legacy):
    program = legacy.program.read_bytes().replace(b"conv2d_0.b_0", b"conv2d_0/b_0")
    data = legacy.parameters.read_bytes()
    shutil.rmtree(legacy.folder)
    (legacy.folder / "conv2d_0").mkdir(parents=True)
    end_of_bias = 20 + data[16] + 3 * 4
    files = {"__model__": program, "conv2d_0/b_0": data[:end_of_bias], "conv2d_0.w_0": data[end_of_bias:]}
    for name, contents in {**files, "notes.txt": b"x"}.items():
        (legacy.folder / name).write_bytes(contents)
    legacy.assert_runs()
    assert set(frontends.locate(legacy.folder).paths) == {legacy.folder / name for name in files}


def test_a_model_folder_with_a_file_for_each_parameter(legacy):
    legacy.program.rename(legacy.folder / "__model__")
    data = legacy.parameters.read_bytes()
    legacy.parameters.unlink()
    end_of_bias = 20 + data[16] + 3 * 4
    (legacy.folder / "conv2d_0.b_0").write_bytes(data[:end_of_bias])
    with pytest.raises(ModelFileError, match="a file for conv2d_0.w_0"):
        legacy.read()
    (legacy.folder / "conv2d_0.w_0").write_bytes(data[end_of_bias:])
    legacy.assert_runs()
    assert len(frontends.locate(legacy.folder).paths) == 3


def test_a_parameters_name_cannot_lead_out_of_the_folder(legacy):
    program = legacy.program.read_bytes().replace(b"conv2d_0.b_0", b"../../secret")
    (legacy.folder / "__model__").write_bytes(program)
    with pytest.raises(ModelFileError, match="leads out of its folder"):
        legacy.read(legacy.folder / "__model__")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_saved_again(pir, encoding):
    text = json.dumps(json.loads(pir.program.read_bytes()), indent=2)
    pir.program.write_text(text, encoding=encoding, newline="\r\n")
    pir.assert_runs()


FOLDERS = {
    "there is no model": ["notes.txt", "config.json"],
    "several models: a.pdmodel, b.onnx": ["a.pdmodel", "a.pdiparams", "b.onnx"],
    "several models: det.json, rec.json": ["det.json", "det.pdiparams", "rec.json", "rec.pdiparams"],
    "training checkpoint": ["best.pdparams", "best.pdopt"],
}


@pytest.mark.parametrize("message", FOLDERS)
def test_a_folder_without_exactly_one_model(message, tmp_path):
    for name in FOLDERS[message]:
        (tmp_path / name).write_text("{}")
    with pytest.raises(ModelFileError, match=message):
        frontends.locate(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("best.pdparams", "training checkpoint"),
        ("best", "training checkpoint"),
        ("model.tar", "archive"),
        ("absent/model", "does not exist"),
        pytest.param("x" * 5000, "cannot be read", marks=on_posix),
    ],
    ids=lambda text: text[:20],
)
def test_a_path_that_is_no_model(name, message, tmp_path):
    for file in "best.pdparams", "model.tar":
        (tmp_path / file).write_text("{}")
    with pytest.raises(ModelFileError, match=message):
        frontends.locate(tmp_path / name)


@on_posix  # the path is too long for Windows
def test_an_onnx_models_files_include_its_external_data(tmp_path):
    weight = onnx.numpy_helper.from_array(np.ones(9, "float32"), "w")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight]))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w" * 200, size_threshold=0)
    assert frontends.locate(tmp_path).paths == [tmp_path / "m.onnx", tmp_path / ("w" * 200)]


def test_locating_a_model_imports_no_parser():
    check = (
        "import oarlock.frontends, sys; sys.exit('google.protobuf' in sys.modules or 'onnx' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


SPOILED = {
    "is empty": lambda data: b"",
    "cut off": lambda data: data[: len(data) // 2],
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML": lambda data: b"\n<!DOCTYPE html><html><body>404 Not Found</body></html>",
    "damaged": lambda data: bytes(range(1, 256)),
}


@pytest.mark.parametrize("file", ["program", "parameters"])
@pytest.mark.parametrize("message", SPOILED)
def test_a_spoiled_download(model, file, message):
    path = getattr(model, file)
    path.write_bytes(SPOILED[message](path.read_bytes()))
    with pytest.raises(ModelFileError, match=message) as caught:
        oarlock.load(model.folder)
    assert path.name in str(caught.value)


def record(*dims):
    description = TensorDesc(dtype=5, dims=dims).SerializeToString()
    return struct.pack("<IQII", 0, 0, 0, len(description)) + description


WRONG_PARAMETERS = {
    "bytes left": lambda data: data + data,
    r"holds float32\[7\] where the program declares conv2d_0.b_0 as float32\[3\]": lambda data: (
        record(7) + data
    ),
    "where the program declares": lambda data: record(2**40, 2**40),
    "is a pickle": lambda data: b"\x80\x04" + data,
}


@pytest.mark.parametrize("message", WRONG_PARAMETERS)
def test_parameters_of_another_model(model, message):
    model.parameters.write_bytes(WRONG_PARAMETERS[message](model.parameters.read_bytes()))
    with pytest.raises(ModelFileError, match=message):
        model.read()


def test_missing_parameters(model):
    model.parameters.unlink()
    with pytest.raises(ModelFileError, match="pdiparams file with its 2 parameters is missing"):
        model.read()


def edited(legacy, edit):
    program = ProgramDesc.FromString(legacy.program.read_bytes())
    edit(program)
    legacy.program.write_bytes(program.SerializeToString())


def test_an_absurd_shape(legacy):
    def edit(program):
        next(v for v in program.blocks[0].vars if v.name == "x0").type.dense.tensor.dims[:] = [2**31] * 4

    edited(legacy, edit)
    with pytest.raises(ModelFileError, match="x0 declares the absurd shape"):
        legacy.read()


def test_a_block_that_contains_itself(legacy):
    edited(legacy, lambda program: program.blocks[1].ops.add(type="while").attrs.add(type=8, block=1))
    with pytest.raises(ModelFileError, match="block 1 is missing or belongs to two ops"):
        legacy.read()


def test_absurd_nesting(pir):
    document = json.loads(pir.program.read_bytes())
    for _ in range(40):
        op = {"#": "1.if", "regions": document["program"]["regions"]}
        document["program"]["regions"] = [{"blocks": [{"args": [], "ops": [op]}]}]
    for text in json.dumps(document), "[" * 10**6:
        pir.program.write_text(text)
        with pytest.raises(ModelFileError, match="nested"):
            pir.read()


def test_paddle_2_ends_a_backward_slice_at_minus_one(tmp_path):
    save_function(lambda x: x[2:-1:-1], [given([0, 1, 2, 3], "float32")], "legacy", tmp_path / "model")
    program = ProgramDesc.FromString((tmp_path / "model.pdmodel").read_bytes())
    for version, expected in (3_003_001, []), (2_006_002, [2, 1, 0]):
        program.version.number = version
        (tmp_path / "model.pdmodel").write_bytes(program.SerializeToString())
        (y,) = ir.interpret(frontends.read(frontends.locate(tmp_path)), [np.arange(4, dtype="float32")])
        assert y.tolist() == expected


def test_a_scalar_is_a_vector_where_an_old_file_declares_one(tmp_path):
    save_function(lambda x: paddle.stack([x.mean()] * 2), [IMAGE], "legacy", tmp_path / "model")
    program = ProgramDesc.FromString((tmp_path / "model.pdmodel").read_bytes())
    next(v for v in program.blocks[0].vars if v.name.startswith("mean")).type.dense.tensor.dims.append(1)
    (tmp_path / "model.pdmodel").write_bytes(program.SerializeToString())
    assert frontends.read(frontends.locate(tmp_path)).outputs[0].shape == (2, 1)


def test_an_input_that_is_an_axis_is_specialised_on(tmp_path):
    feeds = [IMAGE, given([1], "int32")]
    arrays, expected = save_function(
        lambda x, axis: paddle.concat([x, x], axis), feeds, "pir", tmp_path / "m"
    )
    model = oarlock.load(tmp_path)
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["x0", "x1", "fetch_name_0"]
    assert_same(model.run(arrays), expected)
    assert model(IMAGE.array, np.int32([3])).shape == (2, 4, 6, 14)


def test_channels_that_a_filter_fixes_are_not_dynamic(legacy):
    def edit(program):
        next(v for v in program.blocks[0].vars if v.name == "x0").type.dense.tensor.dims[1] = -1

    edited(legacy, edit)
    assert legacy.read().inputs[0].shape[1] == 4


ODD_VALUES = [None, True, -1, 0, 3, 2**31, 2**62, -(2**63), 1e300, "", "x", [], [0], [-1, 2**40], {}]


def with_flipped_bytes(data, rng):
    spoiled = bytearray(data)
    for position in rng.integers(len(data), size=rng.integers(1, 4)):
        spoiled[position] = rng.choice([0, 1, 2, 127, 255, rng.integers(256)])
    return bytes(spoiled)


def with_an_odd_value(data, rng):
    """JSON that still parses: bytes alone seldom get that far."""
    document = json.loads(data)
    places = [(document, "program")]
    for parent, key in places:
        if isinstance(child := parent[key], dict | list):
            places += [(child, k) for k in (child if isinstance(child, dict) else range(len(child)))]
    parent, key = places[rng.integers(len(places))]
    parent[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    return json.dumps(document).encode()


@pytest.mark.parametrize("rounds", [150, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("file", ["program", "parameters"])
def test_fuzzed_files_are_read_or_refused(model, file, rounds, rng):
    path = getattr(model, file)
    original, refusals = path.read_bytes(), 0
    for _ in range(rounds):
        path.write_bytes((with_an_odd_value if path.suffix == ".json" else with_flipped_bytes)(original, rng))
        try:
            ir.verify(model.read())
        except OarlockError:
            refusals += 1
    assert 0 < refusals < rounds
