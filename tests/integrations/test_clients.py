"""Real packages that are written for ONNX Runtime give its results under `oarlock exec`."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from benchmarks import text, zoo
from oarlock.testing.checks import assert_close
from tests.environments import REPOSITORY, run

pytestmark = pytest.mark.slow

JOBS = {  # each function of clients.py, and its model. Those without one are given a page.
    "features": zoo.minilm_folder,
    "generation": lambda: zoo.path("smollm2").parent,
    "transcription": lambda: zoo.path("whisper-decoder").parent,
    "sentence_transformers": zoo.minilm_folder,
    "fastembed": zoo.minilm_folder,
    "rapidocr_onnxruntime": None,
    "rapid_layout": None,
}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "page.png"
    text.page(480, 640)[0].save(path)
    return path


@pytest.fixture(scope="module")
def python_without_onnxruntime(tmp_path_factory):
    """An environment with links to all the other packages."""
    folder = tmp_path_factory.mktemp("without")
    run(zoo.clients(), "-m", "venv", "--without-pip", folder)
    (packages,), (links,) = (root.glob("lib/*/site-packages") for root in (zoo.clients().parents[1], folder))
    for package in packages.iterdir():
        if not package.name.startswith("onnxruntime"):
            (links / package.name).symlink_to(package)
    return folder / "bin/python"


@cache
def outcome(*command):
    """The package whose sessions ran, and the results."""
    variables = os.environ | {"PYTHONPATH": str(REPOSITORY / "src"), "HF_HUB_OFFLINE": "1"}
    printed = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("is_installed", [True, False], ids=["beside it", "without it"])
@pytest.mark.parametrize("job", JOBS)
def test_a_package_gets_onnx_runtimes_results(job, is_installed, page, python_without_onnxruntime):
    program = Path(__file__).with_name("clients.py"), job, JOBS[job]() if JOBS[job] else page
    python = zoo.clients() if is_installed else python_without_onnxruntime
    peer, expected = outcome(zoo.clients(), *program)
    engine, results = outcome(python, "-m", "oarlock", "exec", "--use-in", "onnxruntime", *program)
    assert (peer, engine) == ("onnxruntime", "oarlock")
    assert expected
    for found, wanted in zip(map(np.array, results), expected, strict=True):
        assert found.size
        if found.dtype.kind == "f":
            assert_close(found, wanted, 1e-4)
        else:
            assert found.tolist() == wanted
