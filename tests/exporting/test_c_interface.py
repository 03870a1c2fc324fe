"""Programs in C and Rust use exported libraries, here and on other platforms."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import oarlock
from benchmarks import zoo
from oarlock.backends.cpu.isa import host_isa
from oarlock.exporting.platforms import PLATFORMS
from tests.exporting import support
from tests.exporting.support import EXAMPLES, LEAST, UPSCALER, built, check_example, finished, needs_cc
from tests.runtime import aarch64, wine

pytestmark = needs_cc

HERE = Path(__file__).parent
#: The header and the weights that `ADDITION` got when both were at version 1.
VERSION_1 = HERE / "version_1"
ADDITION = "f (float[n, 3] x) => (float[n, 3] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }"
OCR_SHAPES = {
    "v4-det": [(1, 3, 64, 96), (2, 3, 32, 32), (1, 3, 160, 128)],
    "v4-rec": [(1, 3, 48, 96), (2, 3, 48, 40), (1, 3, 48, 200)],
}
VALGRIND = "valgrind", "-q", "--error-exitcode=9", "--leak-check=full"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


needs_zig = pytest.mark.skipif(not find_spec("ziglang"), reason="needs the export extra")
on_x86 = pytest.mark.skipif(host_isa().arch != "x86", reason="needs an x86 processor")


def zig(platform):
    return sys.executable, "-m", "ziglang", "cc", "-O2", "-target", PLATFORMS[platform].zig_target


@pytest.fixture(scope="module")
def upscaler(tmp_path_factory):
    oarlock.export(UPSCALER, folder := tmp_path_factory.mktemp("exports") / "model", isas=[LEAST])
    return folder


@pytest.fixture(scope="module")
def misuse(upscaler):
    oarlock.export(UPSCALER, other := upscaler.with_name("other"), isas=[LEAST])
    program = built(HERE / "misuse.c", upscaler / "misuse", upscaler, other, compiler=("cc", "-pthread"))
    return program, upscaler / "model.weights", other / "other.weights"


def test_the_c_example(upscaler, rng):
    program = built(EXAMPLES / "run.c", upscaler / "run", upscaler)
    assert (
        check_example([program], upscaler, oarlock.load(UPSCALER), rng.random((2, 3, 17, 30), "f")) == LEAST
    )


@needs("rustc")
def test_the_rust_example(upscaler, rng):
    options = "--edition=2021", "-Dwarnings", f"-L{upscaler}", f"-Clink-arg=-Wl,-rpath,{upscaler}"
    subprocess.run(["rustc", *options, EXAMPLES / "run.rs", "-o", program := upscaler / "rust"], check=True)
    said, y = support.example_result([program], upscaler, x := rng.random((1, 3, 9, 8), "f"))
    assert said == "[1, 3, 18, 16]\n"
    support.assert_same([y], [oarlock.load(UPSCALER)(x).ravel()])


@needs("c++")
def test_the_header_is_cplusplus_too(upscaler):
    assert finished("c++", "-Werror", "-Wall", "-fsyntax-only", "-xc++", upscaler / "model.h").stderr == ""


def test_each_mistake_of_a_caller_is_an_error(misuse):
    process = finished(*misuse)
    assert (process.returncode, process.stderr) == (0, "")


def test_version_1_of_the_interface_and_of_the_weights_still_serves(tmp_path):
    oarlock.export(path := support.saved(ADDITION, tmp_path), folder := tmp_path / "model", isas=[LEAST])
    shutil.copy(VERSION_1 / "model.weights", folder)
    program = built(EXAMPLES / "run.c", tmp_path / "run", folder, headers=[VERSION_1])
    check_example([program], folder, oarlock.load(path), np.ones((2, 3), "f"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF")
@needs("readelf")
def test_the_library_needs_only_the_c_library_and_shows_only_its_interface(upscaler):
    lines = [
        *map(
            str.split, finished("readelf", "-Wd", "--dyn-syms", upscaler / "libmodel.so").stdout.splitlines()
        )
    ]
    needed = {words[-1].partition(".")[0] for words in lines if "(NEEDED)" in words}
    assert needed <= {"[libc", "[libdl", "[libpthread"}
    shown = {words[-1] for words in lines if "FUNC" in words and "UND" not in words} - {"_init", "_fini"}
    assert shown == {f"model_{name}" for name in "version open describe run free close".split()}


@pytest.mark.slow
@needs("valgrind")
def test_threads_and_mistakes_are_clean_under_valgrind(misuse):
    process = finished(*VALGRIND, *misuse)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.slow
@on_x86
@needs("qemu-x86_64")
def test_an_older_processor_gets_what_it_runs_or_a_refusal(tmp_path, rng):
    oarlock.export(UPSCALER, folder := tmp_path / "model")
    program, x = built(EXAMPLES / "run.c", tmp_path / "run", folder), rng.random((1, 3, 8, 8), "f")
    for cpu, isa in {"Haswell": "avx2", "Haswell,-xsave": "sse4.2", "Nehalem": "sse4.2"}.items():
        assert check_example(["qemu-x86_64", "-cpu", cpu, program], folder, oarlock.load(UPSCALER), x) == isa
    with pytest.raises(AssertionError, match="It holds: zen4 avx512 avx2 sse4.2"):
        support.example_result(["qemu-x86_64", "-cpu", "core2duo", program], folder, x)


def check_ocr(name, command, folder, shapes=slice(None), **variables):
    model, rng = oarlock.load(zoo.path(name)), np.random.default_rng(0)
    for shape in OCR_SHAPES[name][shapes]:
        check_example(command, folder, model, rng.standard_normal(shape, "f"), 1e-3, **variables)


@pytest.mark.slow
@pytest.mark.parametrize("name", OCR_SHAPES)
def test_ocr_here(name, tmp_path):
    exported = oarlock.export(zoo.path(name), folder := tmp_path / "model")
    check_ocr(name, [program := built(EXAMPLES / "run.c", tmp_path / "run", folder)], folder)
    if shutil.which("valgrind"):
        check_ocr(name, [*VALGRIND, program], folder, slice(1))
    assert max(exported.code_bytes.values()) < 2e6
    assert name != "v4-det" or sum(file.stat().st_size for file in exported.files) < 30e6


@pytest.mark.slow
@needs_zig
@needs("qemu-aarch64")
@pytest.mark.parametrize("name", OCR_SHAPES)
def test_ocr_on_arm(name, tmp_path):
    oarlock.export(zoo.path(name), folder := tmp_path / "model", platform="linux-arm64")
    program = built(EXAMPLES / "run.c", tmp_path / "run", folder, compiler=zig("linux-arm64"))
    check_ocr(name, [*aarch64.command()[:-1], program], folder)


@pytest.mark.slow
@needs_zig
@needs("qemu-aarch64")
def test_arm_extensions_are_used_where_they_are(tmp_path, rng):
    oarlock.export(UPSCALER, folder := tmp_path / "model", "int8", "linux-arm64")
    program = built(EXAMPLES / "run.c", tmp_path / "run", folder, compiler=zig("linux-arm64"))
    model, x = oarlock.load(UPSCALER), rng.random((1, 3, 16, 16), "f")
    for cpu, isa in {"cortex-a72": "neon", "neoverse-n1": "neon-dot", "max": "neon-bf16"}.items():
        assert check_example([*aarch64.command()[:-1], "-cpu", cpu, program], folder, model, x, 0.02) == isa


@pytest.mark.slow
@on_x86
@needs_zig
@needs("wine")
@pytest.mark.parametrize("name", OCR_SHAPES)
def test_ocr_on_windows(name, tmp_path):
    oarlock.export(zoo.path(name), folder := tmp_path / "model", platform="windows-x86_64")
    program = built(EXAMPLES / "run.c", folder / "run.exe", folder, compiler=zig("windows-x86_64"))
    wine.command()  # makes the prefix
    check_ocr(name, ["wine", program], folder, **wine.WINE)


ON_WINDOWS = """
import sys, numpy as np, psutil
sys.path.insert(0, sys.argv[1])
import first, second
x, threads = np.ones((1, 3, 64, 64), "f"), psutil.Process().num_threads
before, a, b = threads(), first.load(), second.load()
assert (a(x) == b(x)).all() and threads() == before + a.threads - 1
np.save(sys.argv[1] + "/y.npy", b(x))
"""


@pytest.mark.slow
@on_x86
@needs_zig
@needs("wine")
def test_packages_on_windows_share_their_threads_in_a_folder_of_any_name(tmp_path):
    for name in "first", "second":
        oarlock.export(UPSCALER, tmp_path / "模型" / name, platform="windows-x86_64", isas=[LEAST])
    process = finished(*wine.command(), "-c", ON_WINDOWS, f"Z:{tmp_path}/模型")
    assert process.returncode == 0, process.stderr
    support.assert_same(
        [np.load(tmp_path / "模型/y.npy")], [oarlock.load(UPSCALER)(np.ones((1, 3, 64, 64), "f"))]
    )


@pytest.mark.slow
@needs_zig
@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_program_links_with_the_export_for_each_platform(platform, tmp_path):
    oarlock.export(UPSCALER, folder := tmp_path / "model", "int8", platform)
    program = tmp_path / ("run.exe" if platform.startswith("windows") else "run")
    assert b"model_open" in built(EXAMPLES / "run.c", program, folder, compiler=zig(platform)).read_bytes()
