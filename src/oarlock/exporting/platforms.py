"""The systems that a model can be exported for, and how a library is linked for each."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from oarlock.backends.cpu.isa import NEON, SSE42, Isa, host_isas
from oarlock.errors import OarlockError, closest

_LIBRARIES = dict(linux="lib{}.so", macos="lib{}.dylib", windows="{}.dll")
_LINKER_OPTIONS = dict(
    linux=["-s", "-Wl,-soname,lib{}.so", "-lpthread", "-ldl"],
    macos=["-Wl,-install_name,@rpath/lib{}.dylib"],
    windows=["-s", "-Wl,--out-implib,{}.lib", "-lapi-ms-win-core-synch-l1-2-0"],
)


@dataclass(frozen=True)
class Platform:
    triple: str
    zig_target: str

    @property
    def baseline(self) -> Isa:
        """What every processor runs, so that a library can say that it needs a better one."""
        if self.triple.startswith("x86"):
            return replace(SSE42, triple=self.triple, cpu="x86-64", features="+sse2,+prfchw")
        return replace(NEON, triple=self.triple)


PLATFORMS = {
    "linux-x86_64": Platform("x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.17"),
    "linux-arm64": Platform("aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.17"),
    "windows-x86_64": Platform("x86_64-w64-windows-gnu", "x86_64-windows-gnu"),
    "windows-arm64": Platform("aarch64-w64-windows-gnu", "aarch64-windows-gnu"),
    "macos-x86_64": Platform("x86_64-apple-macosx11.0.0", "x86_64-macos.11.0"),
    "macos-arm64": Platform("arm64-apple-macosx11.0.0", "aarch64-macos.11.0"),
}


class Linker:
    """The system's `cc` for this machine's own platform, if no other is named, and else Zig's."""

    def __init__(self, name: str | None) -> None:
        host = host_isas()[0]
        self.name = name or f"{host.system}-{'x86_64' if host.arch == 'x86' else 'arm64'}"
        if self.name not in PLATFORMS:
            raise OarlockError(f"there is no platform {name!r}", closest(self.name, PLATFORMS))
        self.platform = PLATFORMS[self.name]
        if name is None and host.system != "windows" and (cc := shutil.which("cc")):
            self._command = [cc]
        elif find_spec("ziglang"):
            self._command = [sys.executable, "-m", "ziglang", "cc", "-target", self.platform.zig_target]
        else:
            raise OarlockError(f"there is no linker for {self.name}", 'pip install "oarlock[export]"')

    def link(self, objects: Sequence[bytes], name: str, folder: Path) -> None:
        """Writes the library, and for Windows its import library."""
        system = self.platform.baseline.system
        with TemporaryDirectory(dir=folder) as scratch:
            files = [f"{Path(scratch).name}/{index}.o" for index in range(len(objects))]
            for file, code in zip(files, objects):
                (folder / file).write_bytes(code)
            Path(scratch, "objects").write_text("\n".join(files))
            options = (option.format(name) for option in ["-o", _LIBRARIES[system], *_LINKER_OPTIONS[system]])
            command = [*self._command, "-shared", "-O2", f"@{Path(scratch).name}/objects", *options]
            linked = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if linked.returncode:
            raise OarlockError(f"the linker failed: {linked.stderr.strip()}")
