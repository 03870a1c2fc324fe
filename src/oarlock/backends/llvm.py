"""LLVM text to machine code, and machine code into this process."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

import llvmlite
import llvmlite.binding as binding
from llvmlite.binding import ffi

from oarlock.importing import importing
from oarlock.lang import Target

VERSION: str = llvmlite.__version__

# All that LLVM may call on its own. Other helpers (half conversions, libm) may be missing.
ALLOWED_SYMBOLS = frozenset({"memcpy", "memmove", "memset", "_GLOBAL_OFFSET_TABLE_"})

_library_numbers = itertools.count()


class _ForkGate:
    """Lets any number of threads into LLVM, and holds a fork back until all have left.

    A child born while another thread holds one of LLVM's or llvmlite's locks would wait for it for ever.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._inside = 0
        self._forking = False
        os.register_at_fork(before=self._shut, after_in_parent=self._open, after_in_child=self._open_in_child)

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


_gate = _ForkGate()
_idle_machines: dict[Target, SimpleQueue[Any]] = defaultdict(SimpleQueue)


@cache
def _initialise() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


@contextmanager
def _machine(target: Target) -> Iterator[Any]:
    """A code generator that no other thread is using."""
    try:
        machine = _idle_machines[target].get_nowait()
    except Empty:
        _initialise()
        machine = binding.Target.from_triple(target.triple).create_target_machine(
            target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
        )
    yield machine
    _idle_machines[target].put(machine)


@cache
def _data_layout(target: Target) -> str:
    with _machine(target) as machine:
        return str(machine.target_data)


class Job:
    """The compilation of one module, of which any thread may do the long part, `generate`.

    Each call into LLVM gives up the GIL, and beside a busy thread takes 5 ms to get it back. So the many
    short calls are left to the thread that makes the job and takes its `result`.
    """

    def __init__(self, text: str, target: Target, as_object: bool = True) -> None:
        self._text, self._target, self._as_object = text, target, as_object
        self._buffer: Any = None
        with _gate, ExitStack() as parts:
            context = parts.enter_context(
                binding.create_context()
            )  # the global one never frees its constants
            self._module = parts.enter_context(binding.parse_assembly(text, context))
            self._error = parts.enter_context(ffi.OutputString())
            self._module.data_layout = _data_layout(target)
            self._module.verify()
            self._dispose = weakref.finalize(self, parts.pop_all().close)  # in order, even in a cycle
            self._dispose.atexit = False

    def generate(self) -> None:
        """With a context and a machine to itself, LLVM is safe to enter without llvmlite's lock.

        `TargetMachine.emit_object` holds that lock, so that no two threads would work at once.
        """
        with _gate, _machine(self._target) as machine:
            emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
            self._buffer = emit(machine, self._module, self._as_object, self._error)

    def result(self) -> bytes:
        """The object file or the assembly listing. It can be taken once."""
        if self._buffer is None:
            self.generate()
        with _gate:
            buffer = self._buffer
            assert buffer, str(self._error)
            code = ctypes.string_at(
                ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
            )
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
            self._dispose()
        asked_for = re.findall(r"^declare .*? @([\w.]+)\(", self._text, re.MULTILINE)
        helpers = undefined_symbols(code) - ALLOWED_SYMBOLS - set(asked_for)
        assert not helpers, f"LLVM turned an instruction into a call to {sorted(helpers)}"
        return code


def compile_object(text: str, target: Target) -> bytes:
    """The object file for a module's text. No middle-end pass runs: `lang` has done their work."""
    return Job(text, target).result()


def undefined_symbols(code: bytes) -> set[str]:
    """The names that a 64-bit ELF object leaves to the linker. Other formats give none."""
    if not code.startswith(b"\x7fELF"):
        return set()
    headers_at, count = struct.unpack_from("<40xQ12xH", code)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", code[headers_at : headers_at + 64 * count]))
    start, size, strings = next(place for kind, *place in sections if kind == 2)  # SHT_SYMTAB
    names = code[sections[strings][1] :]
    symbols = struct.iter_unpack("<I2xH16x", code[start : start + size])
    return {names[at : names.index(0, at)].decode() for at, section in symbols if at and not section}


def assembly(text: str, target: Target) -> str:
    """The assembly listing for a module's text; for a GPU, its PTX."""
    return Job(text, target, as_object=False).result().decode()


def new_linker() -> Any:
    """A linker keeps a record of each library that it ever linked, and is freed with the last of them."""
    with _gate:
        binding.initialize_native_target()  # the others would cost a start from the cache 10 MB
        binding.initialize_native_asmprinter()
        # JITLink keeps an object's code and constants together, as the small code model needs.
        return binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class Library:
    """An object file linked into this process. Its code is freed with this handle.

    Its external calls go to `imports` (name -> address), or else to the process's own symbols.
    """

    def __init__(
        self,
        code: bytes,
        exports: Iterable[str],
        imports: Mapping[str, int] | None = None,
        linker: Any = None,
    ) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(code)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        linker = linker or new_linker()
        with _gate:
            self._tracker = builder.link(linker, f"oarlock{next(_library_numbers)}")

    def __getitem__(self, name: str) -> int:
        """The address of an exported function."""
        return int(self._tracker[name])
