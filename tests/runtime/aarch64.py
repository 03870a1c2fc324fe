"""An AArch64 Python under qemu-user, unpacked from the packages of the Debian that this machine runs.

python -m tests.runtime.aarch64 -m pytest tests/lang

QEMU_CPU chooses the processor.
"""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path

ROOT = user_cache_path("oarlock-aarch64")
REPOSITORY = Path(__file__).parents[2]
#: With dot products, bf16 and LSE. The rest would slow the emulator down.
RECENT = "max,sve=off,sme=off,pauth=off"
WHEELS = "hypothesis llvmlite ml_dtypes numpy onnx pillow platformdirs protobuf pytest".split()


def unpack_debian():
    """apt resolves and fetches into folders of its own, so the machine's packages are not touched."""
    for folder in ("apt/lists/partial", "apt/archives/partial"):
        (ROOT / folder).mkdir(parents=True, exist_ok=True)
    (ROOT / "apt/status").touch()
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::Cache={ROOT}/apt"]
    settings += [f"Dir::State={ROOT}/apt", f"Dir::State::status={ROOT}/apt/status"]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "-dy", "--no-install-recommends", "python3", "libstdc++6"], check=True)
    for package in (ROOT / "apt/archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, ROOT / "system"], check=True)


def unpack_wheels():
    python = (ROOT / "system/usr/bin/python3").resolve().name.removeprefix("python")
    options = ["--target", ROOT / "site", "--only-binary=:all:", "--python-version", python, "--upgrade"]
    options += [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", "_2_27", "_2_28")]
    pins = [f"{name}=={version(name)}" for name in WHEELS]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, *pins], check=True)


def command(cpu="cortex-a72"):
    """The words that start that Python, with Oarlock on its path. The default has no extensions."""
    if not (ROOT / "ready").exists():
        unpack_debian()
        unpack_wheels()
        (ROOT / "ready").touch()
    path = os.pathsep.join(map(str, [ROOT / "site", REPOSITORY / "src", REPOSITORY]))
    qemu = ["qemu-aarch64", "-cpu", cpu, "-L", ROOT / "system", "-E", f"PYTHONPATH={path}"]
    return [*qemu, ROOT / "system/usr/bin/python3"]


if __name__ == "__main__":
    sys.exit(subprocess.run([*command(os.environ.get("QEMU_CPU", RECENT)), *sys.argv[1:]]).returncode)
