"""hf:// names, against a folder that stands in for the hub."""

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from oarlock.api import local_path
from oarlock.errors import ModelFileError

FILES = (
    "README.md inference.json inference.pdiparams model.safetensors onnx/a.onnx onnx/a.onnx_data onnx/b.onnx"
)
FETCHED = {
    "owner/repo": "inference.json inference.pdiparams",
    "owner/repo/inference.json": "inference.json inference.pdiparams",
    "owner/repo/onnx/a.onnx": "onnx/a.onnx onnx/a.onnx_data",
    "owner/repo/onnx": "onnx/a.onnx onnx/a.onnx_data onnx/b.onnx",
}


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    names = []

    def snapshot_download(repository, **patterns):
        if repository != "owner/repo":
            raise OSError("404 Client Error")
        names.extend(filter_repo_objects(FILES.split(), **patterns))
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return names


@pytest.mark.parametrize("name", FETCHED)
def test_only_the_models_files_are_fetched(name, fetched, tmp_path):
    assert local_path(f"hf://{name}") == tmp_path.joinpath(*name.split("/")[2:])
    assert fetched == FETCHED[name].split()


@pytest.mark.parametrize(
    ("name", "message"),
    [("owner", "owner/repo"), ("owner/repo/../../x", "owner/repo"), ("owner/gone", "404")],
)
def test_a_wrong_name_is_refused(name, message, fetched):
    with pytest.raises(ModelFileError, match=message):
        local_path(f"hf://{name}")
