"""Machine code into this process. It generates none."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as binding
from llvmlite.binding import ffi

from oarlock.importing import importing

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


gate = _ForkGate()


def new_linker() -> Any:
    """A linker keeps a record of each library that it ever linked, and is freed with the last of them."""
    with gate:
        binding.initialize_native_target()  # the others would cost a start from the cache 10 MB
        binding.initialize_native_asmprinter()
        # JITLink keeps an object's code and constants together, as the small code model needs.
        return binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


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
        linker: Any = None,
    ) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(code)
        self._imports = imports or {}
        for name, source in self._imports.items():
            builder.import_symbol(name, source[name] if isinstance(source, Library) else source)
        for name in exports:
            builder.export_symbol(name)
        linker = linker or new_linker()
        with gate:
            self._tracker = builder.link(linker, f"oarlock{next(_library_numbers)}")

    def __getitem__(self, name: str) -> int:
        """The address of an exported function."""
        return int(self._tracker[name])
