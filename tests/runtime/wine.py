"""Windows' own CPython and wheels under Wine. It needs `wine`, `ld` and `micromamba`, and caches the rest.

python -m tests.runtime.wine -m pytest tests/lang
"""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path

ROOT = user_cache_path("oarlock-wine")
REPOSITORY = Path(__file__).parents[2]
PYTHON = "3.12"
WHEELS = (
    "filelock hypothesis llvmlite ml_dtypes numpy onnx onnxruntime pillow platformdirs protobuf psutil "
    "pytest rich typer"
).split()
WINE = dict(
    WINEPREFIX=str(ROOT / "prefix"), WINEDEBUG="-all", WINEDLLOVERRIDES="mscoree,mshtml=", LC_ALL="C.UTF-8"
)


def set_up(pins):
    shutil.rmtree(ROOT, ignore_errors=True)
    ROOT.mkdir(parents=True)
    python = ["--prefix", ROOT / "python", "--platform=win-64", "--channel=conda-forge", f"python={PYTHON}"]
    wheels = ["--target", ROOT / "site", "--only-binary=:all:", "--python-version", PYTHON, "--no-compile"]
    wheels += [
        "--platform=win_amd64",
        "colorama",
        *pins,
    ]  # pip reads markers as on Linux, and would miss that
    steps = [
        subprocess.Popen(["micromamba", "create", "--yes", "--quiet", *python]),
        subprocess.Popen([sys.executable, "-m", "pip", "install", "--quiet", *wheels]),
        subprocess.Popen(["wine", "winecfg", "-v", "win10"], env=os.environ | WINE),
    ]
    if failed := [step.args for step in steps if step.wait()]:
        raise RuntimeError(f"these failed: {failed}")
    supply_random_numbers()


def supply_random_numbers():
    """Wheels written in Rust import a library that Wine 8 lacks. This one forwards its only call."""
    (exports := ROOT / "random.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    library = ROOT / "python/bcryptprimitives.dll"
    subprocess.run(["ld", "-mi386pep", "--shared", "--entry=0", exports, "-o", library], check=True)


def command():
    """The words that start that Python, with Oarlock on its path."""
    pins = [f"{name}=={version(name)}" for name in WHEELS]
    if not (ready := ROOT / hashlib.sha256(repr(pins).encode()).hexdigest()).exists():
        set_up(pins)
        ready.touch()
    settings = WINE | dict(
        # With Wine's own C runtime, NumPy aborts.
        WINEDLLOVERRIDES="mscoree,mshtml=;winedbg.exe=d;ucrtbase=n",
        WINEPATH=f"Z:{ROOT}/python/Library/bin",
        PYTHONPATH=";".join(f"Z:{path}" for path in (ROOT / "site", REPOSITORY / "src", REPOSITORY)),
    )
    return ["env", *map("=".join, settings.items()), "wine", ROOT / "python/python.exe"]


def run(*arguments):
    """Its exit status. Under Wine it does not start unless its standard streams are pipes or a terminal."""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0)
    with subprocess.Popen([*command(), *arguments], **pipes) as process:
        for piece in iter(lambda: process.stdout.read(4096), b""):
            os.write(sys.stdout.fileno(), piece)
    return process.returncode


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
