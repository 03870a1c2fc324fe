"""Machine code into this process. It generates none."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache

import llvmlite.binding as binding
from llvmlite.binding import ffi

from oarlock.importing import importing
from oarlock.object_files import undefined_symbols

#: What this process's code is compiled for. Windows on x86 keeps its ABI, but in ELF objects: there MCJIT's
#: loader of COFF reads negative addends as huge ones, and aborts. For Arm, LLVM cannot write such objects.
TRIPLE: str = binding.get_process_triple()
if TRIPLE.startswith("x86_64-pc-windows"):
    TRIPLE += "-elf"

_library_numbers = itertools.count()


class _ForkGate:
    """Lets any number of threads into LLVM, and holds a fork back until all have left.

    A child born while another thread holds one of LLVM's or llvmlite's locks would wait for it for ever.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._inside = 0
        self._forking = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._shut, after_in_parent=self._open, after_in_child=self._open_in_child
            )

    def __enter__(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._forking)
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._condition:
            self._inside -= 1
            self._condition.notify_all()

    def _shut(self) -> None:
        importing.acquire()  # first, because a thread that is importing may need LLVM to finish
        with self._condition:
            self._condition.wait_for(lambda: not self._forking)
            self._forking = True
            self._condition.wait_for(lambda: not self._inside)
        ffi.lib._lock.__enter__()  # the collector frees libraries outside the gate

    def _open(self) -> None:
        ffi.lib._lock.__exit__(None, None, None)
        with self._condition:
            self._forking = False
            self._condition.notify_all()
        importing.release()

    def _open_in_child(self) -> None:
        self._condition = threading.Condition()
        self._open()


gate = _ForkGate()


class _JitLink:
    """It keeps an object's code and constants together, as the small code model needs.

    It holds a record of each library that it ever linked, and is freed with the last of them.
    """

    def __init__(self) -> None:
        self._jit = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)

    def link(self, code: bytes, exports: list[str], imports: dict[str, int]) -> tuple[object, dict[str, int]]:
        """What owns the code, and the addresses of the exports."""
        builder = binding.JITLibraryBuilder().add_object_img(code)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        tracker = builder.link(self._jit, f"oarlock{next(_library_numbers)}")
        return tracker, {name: tracker[name] for name in exports}


class _McJit:
    """For Windows, where llvmlite has no JITLink. Its own memory manager keeps an object together too."""

    def link(self, code: bytes, exports: list[str], imports: dict[str, int]) -> tuple[object, dict[str, int]]:
        """Every symbol is found beforehand, because MCJIT ends the process if it misses one."""
        names = undefined_symbols(code) - {"_fltused", "_GLOBAL_OFFSET_TABLE_"}
        addresses = {name: imports.get(name) or _in_windows(name) for name in names}
        module = binding.parse_assembly("".join(f"declare void @{name}()\n" for name in names))
        machine = binding.Target.from_triple(TRIPLE).create_target_machine(opt=0, codemodel="small")
        engine = binding.create_mcjit_compiler(module, machine, use_lmm=True)
        for name, address in addresses.items():
            engine.add_global_mapping(module.get_function(name), address)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        module._as_parameter_._objects.clear()  # hashing it made ctypes tie the pointer to itself
        return engine, {name: engine.get_function_address(name) for name in exports}


@cache
def _in_windows(name: str) -> int:
    for library in "ucrtbase", "kernelbase", "kernel32", "ntdll":
        with suppress(AttributeError):
            return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
    raise RuntimeError(f"Symbols not found: {name}")


Linker = _JitLink | _McJit


def new_linker() -> Linker:
    with gate:
        binding.initialize_native_target()  # the others would cost a start from the cache 10 MB
        binding.initialize_native_asmprinter()
        return _McJit() if sys.platform == "win32" else _JitLink()


class Library:
    """An object file linked into this process. Its code is freed with this handle.

    Its external calls go to `imports`, or else to the process's own symbols. An import is an address, or a
    library that exports the name, which then lasts as long as this one.
    """

    def __init__(
        self,
        code: bytes,
        exports: Iterable[str],
        imports: Mapping[str, int | Library] | None = None,
        linker: Linker | None = None,
    ) -> None:
        self._imports = imports or {}
        addresses = {name: at[name] if isinstance(at, Library) else at for name, at in self._imports.items()}
        linker = linker or new_linker()
        with gate:
            self._code, self._exports = linker.link(code, list(exports), addresses)

    def __getitem__(self, name: str) -> int:
        """The address of an exported function."""
        return self._exports[name]
