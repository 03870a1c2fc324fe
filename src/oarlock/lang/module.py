"""Modules of functions, and their LLVM text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from oarlock.lang.emitter import EMITTER, Emitter, Name
from oarlock.lang.memory import Ptr
from oarlock.lang.types import DType, Pointer, Target, spell
from oarlock.lang.values import Val

# Without these, LLVM may split 512-bit vectors in two on processors tuned for 256 bits.
_X86_ATTRIBUTES = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
_ROUTINE = "; routine "


class Module:
    """Functions that are compiled together. Equal Python gives equal text."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._declarations: dict[str, str] = {}
        self._definitions: dict[str, str] = {}
        self._routines: dict[str, str] = {}

    @contextmanager
    def function(
        self,
        name: str,
        parameters: Sequence[DType | Pointer],
        result: DType | None = None,
        attributes: str = "",
        convention: str = "",
    ) -> Iterator[list[Any]]:
        """Defines a function by the body of the `with`, which gets a Val or Ptr per parameter.

        A function with a `result` must end in `ret`.
        """
        arguments = [
            Ptr(Name(f"%a{n}", 0), np.dtype(kind.dtype), kind.space)
            if isinstance(kind, Pointer)
            else Val(f"%a{n}", 0, np.dtype(kind))
            for n, kind in enumerate(parameters)
        ]
        emitter = Emitter(self.target, self._declarations, self._routines)
        token = EMITTER.set(emitter)
        try:
            yield arguments
            signature = ", ".join([argument.typed for argument in arguments])
        finally:
            EMITTER.reset(token)
        if self.target.arch == "x86":
            attributes += f" {_X86_ATTRIBUTES}"
        returned = "void" if result is None else spell(np.dtype(result))
        head = f"define {convention} {returned} @{name}({signature}) nounwind {attributes} {{"
        end = "ret void" if result is None else "unreachable"
        lines = [head, "entry:", *emitter.prologue, *emitter.scope.lines, end, "}"]
        self._definitions[f"@{name}"] = "\n".join(lines)

    def text(self) -> str:
        """The module as LLVM IR, and after it the module of each routine that it calls."""
        declared = [line for key, line in self._declarations.items() if key not in self._definitions]
        head = f'target triple = "{self.target.triple}"'
        routines = (f"{_ROUTINE}{symbol}\n{text}" for symbol, text in self._routines.items())
        return "".join(["\n".join([head, *self._definitions.values(), *declared, ""]), *routines])


def split_modules(text: str) -> tuple[str, dict[str, str]]:
    """What `Module.text` joins: the module's own text, and each routine's by its symbol."""
    own, *routines = text.split(_ROUTINE)
    return own, {symbol: rest for symbol, _, rest in (routine.partition("\n") for routine in routines)}
