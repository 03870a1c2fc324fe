"""Exports small models, and builds and runs the programs that use them."""

import importlib.util
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import oarlock
from oarlock.backends.cpu.isa import host_isas
from oarlock.ir.distances import relative_error
from tests.environments import REPOSITORY
from tests.onnx_frontend.harness import parse

UPSCALER = REPOSITORY / "examples/upscaler"
EXAMPLES = REPOSITORY / "examples/exported"
#: One instruction set is enough for most tests, and quicker.
LEAST = host_isas()[-1].name
STRICT = "-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"

needs_cc = pytest.mark.skipif(sys.platform == "win32" or not shutil.which("cc"), reason="needs cc")


def saved(text, folder):
    """The file of a model in ONNX's text form."""
    onnx.save(parse(text), path := folder / "model.onnx")
    return path


def imported(folder):
    spec = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
    spec.loader.exec_module(package := importlib.util.module_from_spec(spec))
    return package


def exported(path, folder, *options, isas=(LEAST,)):
    """The package of a model."""
    oarlock.export(path, folder, *options, isas=isas)
    return imported(folder)


def assert_same(actual, expected, tolerance=1e-5):
    assert [(y.shape, y.dtype) for y in actual] == [(y.shape, y.dtype) for y in expected]
    for ours, theirs in zip(actual, expected):
        assert np.array_equal(ours, theirs) or relative_error(ours, theirs) < tolerance


def built(source, program, *folders, compiler=("cc",), headers=None):
    """A C program, linked with the exports in these folders."""
    options = [f"-I{folder}" for folder in headers or folders]
    options += [word for folder in folders for word in (f"-L{folder}", f"-l{folder.name}")]
    options += [f"-Wl,-rpath,{folder}" for folder in folders if program.suffix != ".exe"]
    subprocess.run([*compiler, *STRICT, source, *options, "-o", program], check=True)
    return program


def finished(*command):
    return subprocess.run(command, input="", capture_output=True, text=True)


def example_result(command, folder, x, **variables):
    """What an example says and writes for an input. `command` starts it."""
    x.tofile(given := folder / "input.bin")
    files = folder / "model.weights", given, folder / "output.bin"
    out, err = folder / "out.txt", folder / "err.txt"  # Wine's services would hold pipes open
    with out.open("w") as stdout, err.open("w") as stderr:
        words = [*command, *files, *map(str, x.shape)]
        status = subprocess.call(words, stdout=stdout, stderr=stderr, env=os.environ | variables)
    assert status == 0, err.read_text()
    return out.read_text(), np.fromfile(files[-1], np.float32)


def check_example(command, folder, model, x, tolerance=1e-5, **variables):
    """Holds the C example to `model`. Returns the instruction set that it used."""
    said, y = example_result(command, folder, x, **variables)
    isa, *shape = said.split()
    assert_same([y.reshape([*map(int, shape)])], [model(x)], tolerance)
    return isa
