"""LLVM text to machine code, and machine code into this process."""

from __future__ import annotations

import itertools
import os
import re
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as binding
from llvmlite.binding import ffi

from oarlock.lang import Target

# All that LLVM may call on its own. Other helpers (half conversions, libm) may be missing.
ALLOWED_SYMBOLS = frozenset({"memcpy", "memmove", "memset", "_GLOBAL_OFFSET_TABLE_"})

# Every call into LLVM takes llvmlite's own lock, so a fork must not happen while it is held.
_llvm_lock: Any = ffi.lib._lock
_lock = threading.RLock()
_library_numbers = itertools.count()


def _before_fork() -> None:
    _lock.acquire()
    _llvm_lock.__enter__()


def _after_fork() -> None:
    _llvm_lock.__exit__(None, None, None)
    _lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


@cache
def _initialise() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


@cache
def _machine(target: Target) -> Any:
    _initialise()
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


@contextmanager
def _parsed(text: str, target: Target) -> Iterator[Any]:
    """The verified module, in a context of its own: the global one never frees its constants."""
    with _lock, binding.create_context() as context:
        with binding.parse_assembly(text, context) as module:
            module.data_layout = str(_machine(target).target_data)
            module.verify()
            yield module


def compile_object(text: str, target: Target) -> bytes:
    """The object file for a module's text. No middle-end pass runs: `lang` has done their work."""
    with _parsed(text, target) as module:
        code = bytes(_machine(target).emit_object(module))
    asked_for = re.findall(r"^declare .*? @([\w.]+)\(", text, re.MULTILINE)
    helpers = undefined_symbols(code) - ALLOWED_SYMBOLS - set(asked_for)
    assert not helpers, f"LLVM turned an instruction into a call to {sorted(helpers)}"
    return code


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
    with _parsed(text, target) as module:
        return str(_machine(target).emit_assembly(module))


@cache
def _linker() -> Any:
    _initialise()
    # JITLink keeps an object's code and constants together, as the small code model needs.
    return binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class Library:
    """An object file linked into this process. Its code is freed with this handle.

    Its external calls go to `imports` (name -> address), or else to the process's own symbols.
    """

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(code)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with _lock:
            self._tracker = builder.link(_linker(), f"oarlock{next(_library_numbers)}")

    def __getitem__(self, name: str) -> int:
        """The address of an exported function."""
        return int(self._tracker[name])
