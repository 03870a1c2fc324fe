"""Real models on emulated processors, with the whole of Oarlock running there. These need qemu-user."""

import subprocess
import sys

import numpy as np
import pytest

import oarlock
from benchmarks import text, zoo
from oarlock import frontends, ir
from tests.runtime import aarch64
from tests.runtime.models import REPOSITORY, UPSCALER, in_new_process, picture

pytestmark = pytest.mark.slow

PROCESSORS = {
    "sse4.2": lambda: ["qemu-x86_64", "-cpu", "Nehalem", sys.executable],
    "avx2": lambda: ["qemu-x86_64", "-cpu", "Haswell", sys.executable],
    "neon": aarch64.command,
}
MODELS = {
    "upscaler": lambda: (UPSCALER, picture(21, 34)),
    "v4-det": lambda: (zoo.path("v4-det"), text.page_batch(1, 96, 160)),
    "v4-rec": lambda: (zoo.path("v4-rec"), text.line_batch(1, 160)[0]),
}


def run_there(model, folder):
    from oarlock.backends.cpu.isa import host_isa

    np.save(f"{folder}/y.npy", oarlock.load(model)(np.load(f"{folder}/x.npy")))
    print(host_isa())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("isa", PROCESSORS)
def test_a_real_model_is_right_even_with_this_processors_code_in_the_cache(isa, name, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # NumPy would obey it on a processor that cannot
    path, x = MODELS[name]()
    oarlock.load(path)
    np.save(tmp_path / "x.npy", x)
    assert in_new_process(run_there, str(path), str(tmp_path), python=PROCESSORS[isa](), timeout=1800) == isa
    (expected,) = ir.interpret(frontends.read(frontends.locate(path)), [x], precise=True)
    assert np.linalg.norm(np.load(tmp_path / "y.npy") - expected) <= 1e-4 * np.linalg.norm(expected)


def test_the_kernel_tests_pass_on_neon():
    tests = [
        "tests/lang",
        "tests/backend",
        "tests/dense",
        "tests/runtime/test_scheduler.py",
        "tests/runtime/test_evaluator.py",
        "-k",
        "not cuda and not job_slots",  # that one starts a process, which would not be emulated
    ]
    subprocess.run([*aarch64.command(), "-m", "pytest", "-q", *tests], cwd=REPOSITORY, check=True)
