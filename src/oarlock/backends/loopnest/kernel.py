"""The bridge from symbolic sizes and buffers to a kernel's arguments, and from its text to a launch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Generic, Self, TypeVar

from oarlock import lang
from oarlock.ir import Size
from oarlock.ir.sizes import (
    Atom,
    Binary,
    Expr,
    FloorDiv,
    Min,
    Monomial,
    Sum,
    Symbol,
    coefficients,
    is_nonnegative,
)
from oarlock.lang import Index, Ptr, Val
from oarlock.program import Buffer, Launch, Work

TargetT = TypeVar("TargetT", bound=lang.Target)


class BaseKernel(Generic[TargetT]):
    """A kernel being written, for any target: `with` opens its function, `launch` finishes it."""

    def __init__(self, isa: TargetT) -> None:
        self.isa = isa
        self.module = lang.Module(isa)
        self.arguments: list[Size | Buffer] = []
        self.scratch_bytes: Size = 0
        self._sizes: dict[Size, Val] = {}
        self._pointers: dict[Buffer, Ptr] = {}
        self._is_natural: dict[FloorDiv, bool] = {}
        self._polynomials: dict[tuple[Size, frozenset[Symbol]], list[tuple[Monomial, Size]]] = {}
        self._context = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)

    def _receive_size(self, size: Size) -> Val:
        raise NotImplementedError

    def _receive_buffer(self, buffer: Buffer) -> Ptr:
        raise NotImplementedError

    def fail(self, code: Index) -> None:
        """Reports a bad input with a code other than 0. The kernel goes on, and must stay in bounds."""
        raise NotImplementedError

    def argument(self, size: Size) -> Val:
        """`size` as a run-time value even if it is an int, so that more launches share one kernel."""
        if size not in self._sizes:
            with lang.at_entry():
                self._sizes[size] = self._receive_size(size)
            self.arguments.append(size)
        return self._sizes[size]

    def size(self, size: Size) -> Index:
        """An int as it is; a symbolic size as an argument."""
        return self.argument(size) if isinstance(size, Expr) else int(size)

    def pointer(self, buffer: Buffer) -> Ptr:
        """The address of a buffer's first element."""
        if buffer not in self._pointers:
            with lang.at_entry():
                self._pointers[buffer] = self._receive_buffer(buffer)
        return self._pointers[buffer]

    def index(self, size: Size, bound: Mapping[Symbol, Index]) -> Index:
        """`size` with its loop symbols `bound` to scalars or vectors.

        Whatever depends on no bound symbol is worked out by the host, so no symbol shows in the text.
        """
        if not isinstance(size, Expr):
            return int(size)
        if isinstance(size, Atom):
            return self.size(size) if size.symbols.isdisjoint(bound) else self._atom(size, bound)
        key = size, size.symbols.intersection(bound)
        if (polynomial := self._polynomials.get(key)) is None:
            polynomial = self._polynomials[key] = _polynomial(*key)
        terms: list[Index] = []
        for varying, coefficient in polynomial:
            term = self.size(coefficient)
            for atom in varying:
                term = term * self._atom(atom, bound)
            terms.append(term)
        return sum(sorted(terms, key=_outermost_first), size.terms.get((), 0))

    def _atom(self, atom: Atom, bound: Mapping[Symbol, Index]) -> Index:
        if isinstance(atom, Symbol):
            return bound[atom]
        assert isinstance(atom, Binary)
        left, right = self.index(atom.left, bound), self.index(atom.right, bound)
        if isinstance(atom, Sum):
            return left + right
        if not isinstance(atom, FloorDiv):
            return lang.minimum(left, right) if isinstance(atom, Min) else lang.maximum(left, right)
        if atom not in self._is_natural:
            self._is_natural[atom] = is_nonnegative(atom.left) and is_nonnegative(atom.right)
        if self._is_natural[atom]:
            return self._quotient(left, atom.right, bound)
        return left // right if isinstance(right, Val) or right else 0

    def _quotient(self, dividend: Index, divisor: Size, bound: Mapping[Symbol, Index]) -> Index:
        """Neither operand is negative."""
        return lang.divide_index(dividend, self.index(divisor, bound))[0]

    def launch(self, tasks: Size, work: Work) -> Launch:
        """The finished kernel, to be run on `tasks` pieces of work."""
        return Launch(self.module.text(), tuple(self.arguments), tasks, self.scratch_bytes, work)


def _polynomial(size: Expr, bound: frozenset[Symbol]) -> list[tuple[Monomial, Size]]:
    """Its terms in the atoms that vary, but for its constant."""
    terms = coefficients(size, lambda atom: not atom.symbols.isdisjoint(bound))
    return [(varying, c if varying else c - size.terms.get((), 0)) for varying, c in terms.items()]


def _outermost_first(term: Index) -> tuple[int, int]:
    """Summing in this order lets the partial sums leave the inner loops."""
    return (term.lanes, term.depth) if isinstance(term, Val) else (0, 0)
