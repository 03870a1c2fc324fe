"""What a user installs: a pure-Python wheel that needs only its declared dependencies."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.environments import REPOSITORY, environment, pip_install, run

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
PYTHONS = os.environ.get("OARLOCK_TEST_PYTHONS", sys.executable).split(os.pathsep)


def test_importing_oarlock_loads_nothing_heavy():
    code = "import sys, oarlock; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "oarlock" in loaded.split()
    assert not {"hypothesis", "llvmlite", "numpy", "onnx", "paddle", "typer"} & set(loaded.split())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, REPOSITORY)
    (built,) = folder.iterdir()
    return built


def assert_runs_the_main_job(python, folder):
    """Outside the checkout, on a Paddle model and on an ONNX one."""
    shutil.copytree(REPOSITORY / "examples" / "upscaler", folder / "upscaler")
    relu = '<ir_version: 8, opset_import: ["" : 18]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
    run(
        python,
        "-c",
        f"import onnx.parser; onnx.save(onnx.parser.parse_model({relu!r}), 'relu.onnx')",
        cwd=folder,
    )
    for arguments in (["upscaler", "1x3x20x30"], ["relu.onnx", "100"]):
        report = json.loads(run(python.with_name("oarlock"), "check", *arguments, "--json", cwd=folder))
        assert report["ok"]
        assert "is not installed" in report["notes"][0]


@pytest.mark.slow
def test_the_wheel_is_pure_python_and_typed(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    package = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert sorted(name for name in package if not name.endswith(".py")) == [
        "oarlock/exporting/header.h.in",
        "oarlock/py.typed",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("interpreter", PYTHONS)
def test_the_wheel_runs_with_the_newest_dependencies(interpreter, wheel, tmp_path):
    python = environment(tmp_path / "venv", interpreter)
    pip_install(python, wheel)
    assert_runs_the_main_job(python, tmp_path)


@pytest.mark.slow
def test_the_wheel_runs_with_the_oldest_dependencies(wheel, tmp_path):
    python = environment(tmp_path / "venv")
    pip_install(
        python, wheel, *(re.sub(r">=([\d.]+).*", r"==\1.*", line) for line in PROJECT["dependencies"])
    )
    assert_runs_the_main_job(python, tmp_path)


@pytest.mark.slow
def test_it_installs_from_a_git_url(tmp_path):
    python = environment(tmp_path / "venv")
    pip_install(python, f"git+{REPOSITORY.as_uri()}")
    assert_runs_the_main_job(python, tmp_path)
