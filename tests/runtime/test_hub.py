"""hf:// names, against a dictionary that stands in for the hub, and a cache laid out as its client's is."""

import hashlib
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects

import oarlock
from oarlock import frontends
from oarlock.api import local_path
from oarlock.errors import ModelFileError
from oarlock.frontends.paddle.schema import ProgramDesc
from tests.cli.support import UPSCALER
from tests.onnx_frontend.test_onnx_files import WEIGHTS, save_with_external_data
from tests.systems import HAS_LINKS


def legacy_program(*parameters):
    program = ProgramDesc()
    block = program.blocks.add()
    for name in parameters:
        declared = block.vars.add(name=name, persistable=True).type
        declared.kind, declared.dense.tensor.dtype = 7, 5
    block.ops.add(type="fetch").inputs.add(name="X", variables=parameters[:1])
    return program.SerializeToString()


LOCATIONS = {
    "onnx/a.onnx": "a.onnx_data_1",
    "onnx/b[1].ONNX": "tensors\\model.data",
    "lone/model.onnx": "model.data",
    "escaping.onnx": "../README.md",
    "export/onnx/model.onnx": "model.data",
    "export/onnx/model_q4.onnx": "model.data",
    "single/onnx/net.onnx": "model.data",
}
DATA = "onnx/a.onnx_data_1", "onnx/a.onnx_data_2", "onnx/tensors/model.data", "lone/model.data"
DATA += "export/onnx/model.data", "single/onnx/model.data"
OTHERS = "README.md model.safetensors v1.1/model v1.1/params v1.1/notes each/w each/b/0 each/notes"
FETCHED = {
    "/paddle": "paddle/inference.json paddle/inference.pdiparams",
    "/paddle/inference": "paddle/inference.json paddle/inference.pdiparams",
    "/paddle/inference.json": "paddle/inference.json paddle/inference.pdiparams",
    "/v1.1/": "v1.1/model v1.1/params",
    "/v1.1/model": "v1.1/model v1.1/params",
    "/each": "each/__model__ each/w each/b/0",
    "/onnx/a.onnx": "onnx/a.onnx onnx/a.onnx_data_1",
    "/onnx/b[1].ONNX": "onnx/b[1].ONNX onnx/tensors/model.data",
    "/lone": "lone/model.onnx lone/model.data",
    "/export": "export/onnx/model.onnx export/onnx/model.data",
    "/export/onnx": "export/onnx/model.onnx export/onnx/model.data",
    "/single": "single/onnx/net.onnx single/onnx/model.data",
    "": "escaping.onnx",
}


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """The revision at which each file has been fetched."""
    files = {name: name.encode() for name in OTHERS.split()} | dict.fromkeys(DATA, WEIGHTS.tobytes())
    files |= {f"paddle/{path.name}": path.read_bytes() for path in UPSCALER.glob("inference.*")}
    files["each/__model__"] = legacy_program("w", "b/0")
    for name, location in LOCATIONS.items():
        files[name] = save_with_external_data(tmp_path / "draft", location).read_bytes()
    revisions = {}

    def link(path, target):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not HAS_LINKS:  # as the client does then
            shutil.copy(target, path)
        elif not path.exists():
            path.symlink_to(target)

    def snapshot_download(repository, revision=None, **patterns):
        if repository != "owner/repo":
            raise OSError("404 Client Error")
        folder = tmp_path / "models--owner--repo"
        for name in filter_repo_objects(files, **patterns):
            digest = hashlib.sha256(files[name]).hexdigest()
            shared = tmp_path / "blobs" / digest[:2] / digest
            shared.parent.mkdir(parents=True, exist_ok=True)
            shared.write_bytes(files[name])
            link(folder / "blobs" / digest, shared)
            link(folder / "snapshots/0123" / name, folder / "blobs" / digest)
            revisions[name] = revision
        return str(folder / "snapshots/0123")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository, revision: list(files))
    return revisions


@pytest.mark.parametrize("inside", FETCHED)
def test_only_the_models_files_are_fetched(inside, fetched, tmp_path):
    path = local_path(f"hf://owner/repo{inside}")
    assert path == Path(f"{tmp_path}/models--owner--repo/snapshots/0123{inside}")
    assert set(fetched) == set(FETCHED[inside].split())


def test_the_main_model_is_found_among_variants_that_were_fetched_before(fetched):
    local_path("hf://owner/repo/export/onnx/model_q4.onnx")
    assert frontends.locate(local_path("hf://owner/repo/export")).program.name == "model.onnx"


def test_several_exports_are_listed_and_not_fetched(fetched):
    with pytest.raises(ModelFileError, match="hf://owner/repo/onnx/a.onnx"):
        local_path("hf://owner/repo/onnx")
    assert not fetched


REVISIONS = {"": None, "@v1.0": "v1.0", "@refs/pr/3": "refs/pr/3", "@me%2Fbranch": "me/branch"}


@pytest.mark.parametrize("written", REVISIONS)
def test_a_model_and_its_data_come_from_one_revision(written, fetched):
    model = oarlock.load(f"hf://owner/repo{written}/onnx/b[1].ONNX")
    np.testing.assert_array_equal(model([1] * 6), WEIGHTS)
    assert set(fetched.values()) == {REVISIONS[written]}


REFUSED = {
    "owner": "owner/repo",
    "owner/repo@": "owner/repo",
    "owner/repo/../../x": "owner/repo",
    "owner/gone": "404",
    "owner/repo/onnx": "several models",
    "owner/repo/absent.onnx": "does not exist",
    "owner/repo/escaping.onnx": "lies outside",
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_wrong_name_is_refused(name, fetched):
    with pytest.raises(ModelFileError, match=REFUSED[name]):
        oarlock.load(f"hf://{name}")
