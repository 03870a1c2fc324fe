"""The function being written: nested scopes of LLVM text, with value numbering and hoisting.

A scope's text joins its parent's only when the scope closes. Until then the parent ends just before
the branch into the scope, so hoisting an instruction is appending it to an outer scope.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.lang.types import Target


class Name(NamedTuple):
    """An SSA name and the depth of the scope that defines it."""

    text: str
    depth: int


@dataclass(eq=False)
class Scope:
    """The body of a function, a branch or a loop."""

    entry: str  # the label of its first block
    label: str  # the label of the block being written
    is_loop: bool = False
    lines: list[str] = field(default_factory=list)
    numbered: list[str] = field(default_factory=list)  # the pure instructions that it defines
    assigned: dict[Any, Any] = field(default_factory=dict)  # register -> its latest value
    carried: dict[Any, Any] = field(default_factory=dict)  # register -> its phi atop this loop
    breaks: list[Any] | None = None  # the edges that leave this loop, if it may be broken
    last_branch: Any = None  # the `when` that an `otherwise` would continue


class Emitter:
    """Collects the instructions of one function."""

    def __init__(self, target: Target, declarations: dict[str, str], routines: dict[str, str]) -> None:
        self.target = target
        self.declarations = declarations  # symbol -> its line, shared by the whole module
        self.routines = routines  # symbol -> the text of its module, likewise
        self.prologue: list[str] = []
        self.scopes = [Scope("entry", "entry")]
        self.numbered: dict[str, Name] = {}
        self._count = 0

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def statement(self, instruction: str) -> None:
        """An instruction with no result."""
        self.scopes[-1].lines.append(instruction)

    def effect(self, instruction: str) -> Name:
        """An instruction that runs exactly where it is written."""
        name = self.fresh()
        self.scopes[-1].lines.append(f"{name} = {instruction}")
        return Name(name, len(self.scopes) - 1)

    def pure(self, instruction: str, operand_depth: int | None = None) -> Name:
        """An instruction that depends on its operands alone, and so is written once.

        Given the depth of its deepest operand, it also leaves every loop that it does not vary in.
        """
        scopes = self.scopes
        if (name := self.numbered.get(instruction)) is not None:
            return name
        innermost = len(scopes) - 1
        depth = innermost if operand_depth is None else operand_depth
        assert depth <= innermost, f"an operand of `{instruction}` is used outside its scope"
        while depth < innermost and not scopes[depth + 1].is_loop:
            depth += 1
        name = self.numbered[instruction] = Name(self.fresh(), depth)
        scopes[depth].lines.append(f"{name.text} = {instruction}")
        scopes[depth].numbered.append(instruction)
        return name

    def start_block(self, label: str) -> None:
        self.scope.lines.append(f"{label}:")
        self.scope.label = label

    def open(self, prefix: str, is_loop: bool = False) -> Scope:
        label = self.fresh(prefix)
        self.scopes.append(Scope(label, label, is_loop))
        return self.scope

    def close(self) -> Scope:
        scope = self.scopes.pop()
        for instruction in scope.numbered:
            del self.numbered[instruction]
        return scope


EMITTER: ContextVar[Emitter] = ContextVar("the function being written")
current = EMITTER.get


def target() -> Target:
    """The processor that the current function is written for."""
    return current().target


@contextmanager
def at_entry() -> Iterator[None]:
    """Writes its body outside every open loop and branch, so that its values serve the whole function."""
    emitter = current()
    scopes, numbered = emitter.scopes, emitter.numbered
    emitter.scopes, emitter.numbered = scopes[:1], {}
    yield
    emitter.scopes, emitter.numbered = scopes, numbered
