"""A GPU kernel being written: its parameters, its shared memory, and formulas at one of its threads."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from oarlock import lang
from oarlock.backends.cuda.facts import Facts
from oarlock.backends.cuda.gpu import GLOBAL, VECTOR_BYTES, Gpu
from oarlock.backends.loopnest.formulas import Apply, Formula, Load, Memory, Store
from oarlock.backends.loopnest.kernel import BaseKernel
from oarlock.backends.loopnest.scope import Scope
from oarlock.ir import DType, Expr, Size, Symbol
from oarlock.ir.sizes import slope
from oarlock.lang import Index, Ptr, Val, i32, i64, u32, u64
from oarlock.lang.emitter import Name
from oarlock.lang.floats import bits_of
from oarlock.program import SYMBOL, Buffer, Launch, Work

#: Where a kernel reports a bad input.
ERROR_WORD = Buffer(i64, 1)
#: Indices are int32, which a GPU is far quicker at. The margin leaves room to round up to tiles.
MOST_ELEMENTS = 2**31 - 2**20


@dataclass(frozen=True)
class GridLaunch(Launch):
    """`tasks` blocks of `threads`, each with `scratch_bytes` of shared memory. Arguments go by value."""

    threads: int
    #: The arguments that must not exceed MOST_ELEMENTS.
    indices: tuple[Size, ...]


class GridKernel(BaseKernel[Gpu]):
    """The body is written for one thread. Every buffer starts at a multiple of VECTOR_BYTES."""

    thread: Val
    block: Val

    def __init__(self, gpu: Gpu, facts: Facts, threads: int) -> None:
        super().__init__(gpu)
        self.facts, self.threads = facts, threads
        self._wide: dict[Size, Val] = {}

    def __enter__(self) -> Self:
        function = self.module.function(SYMBOL, [], None, **self.isa.kernel_header(self.threads))
        self._parameters: list[Any] = self._context.enter_context(function)
        self.thread, self.block = self.isa.thread(), self.isa.block()
        return self

    def _receive_size(self, size: Size, dtype: DType = i32) -> Val:
        self._parameters.append(value := Val(f"%a{len(self._parameters)}", 0, dtype))
        return value

    def _receive_buffer(self, buffer: Buffer) -> Ptr:
        self.arguments.append(buffer)
        self._parameters.append(pointer := Ptr(Name(f"%a{len(self._parameters)}", 0), buffer.dtype, GLOBAL))
        return pointer

    def wide_size(self, size: Size) -> Val:
        """A size that may need 64 bits."""
        if size not in self._wide:
            self._wide[size] = self._receive_size(size, i64)
            self.arguments.append(size)
        return self._wide[size]

    def fail(self, code: Index) -> None:
        self.pointer(ERROR_WORD)[0] = code

    def shared(self, dtype: DType, count: int) -> Ptr:
        """The block's shared memory. Every call gives the same bytes."""
        self.scratch_bytes = max(self.facts.about(self.scratch_bytes), count * dtype.itemsize)
        return self.isa.shared_memory().view(dtype)

    def _atom(self, atom: Any, bound: Mapping[Symbol, Index]) -> Index:
        value = super()._atom(atom, bound)
        return lang.cast(value, i32) if isinstance(value, Val) else value

    def _quotient(self, dividend: Index, divisor: Size, bound: Mapping[Symbol, Index]) -> Index:
        """The host works out m = 2^62 // d + 1, and a // d = a * m >> 62 for all a and d below 2^31."""
        if not isinstance(divisor, Expr) or any(symbol in bound for symbol in divisor.symbols):
            return super()._quotient(dividend, divisor, bound)
        a = lang.cast(lang.cast(dividend, u32), u64)
        m = lang.bitcast(self.wide_size(2**62 // divisor + 1), u64)
        return lang.cast((a * (m >> 32) + (a * (m & 0xFFFFFFFF) >> 32)) >> 30, i32)

    def digits(
        self, position: Index, loops: Sequence[Symbol], bound: Mapping[Symbol, Index] | None = None
    ) -> dict[Symbol, Index]:
        """`bound`, and the values of nested `loops` at their step `position`."""
        digits = dict(bound or {})
        for symbol in reversed(loops[1:]):
            rest = self._quotient(position, symbol.limit, digits)
            digits[symbol], position = position - rest * self.index(symbol.limit, digits), rest
        return digits | dict.fromkeys(loops[:1], position)

    def inside(self, margins: Iterable[Size], bound: Mapping[Symbol, Index]) -> Val:
        """Whether no margin is negative."""
        holds = (self.index(margin, bound) >= 0 for margin in margins)
        return functools.reduce(operator.and_, holds, lang.as_val(True))

    def load_if(self, valid: Val, buffer: Buffer, offset: Index, lanes: int) -> Val:
        """An aligned vector, or zeros."""
        loaded = lang.register(0, buffer.dtype, lanes)
        with lang.when(valid):
            loaded.set(self.pointer(buffer).load(offset, lanes, aligned=True))
        return loaded.get()

    def launch(self, tasks: Size, work: Work) -> GridLaunch:
        text, arguments = self.module.text(), tuple(self.arguments)
        return GridLaunch(text, arguments, tasks, self.scratch_bytes, work, self.threads, tuple(self._sizes))


def vector_lanes(facts: Facts, lane: Symbol | None, dtypes: Iterable[DType]) -> int:
    """The widest vector of these dtypes that divides the loop over `lane`."""
    if lane is None:
        return 1
    return min(facts.divisor(lane.limit), 8, *(VECTOR_BYTES // dtype.itemsize for dtype in dtypes))


def aligned_lanes(facts: Facts, address: Size, lane: Symbol) -> int:
    """The widest vector that is contiguous and aligned when `lane` is a multiple of its width."""
    return facts.divisor(address - lane) if slope(address, lane) == 1 else 1


class ThreadScope(Scope):
    """A thread's vectors are whole, and start at a multiple of their width: so it can prove alignment."""

    k: GridKernel

    def _is_aligned(self, access: Memory) -> bool:
        if self.lane is None or self.mask is not None or self._stride(access.address) != 1:
            return False
        return aligned_lanes(self.k.facts, access.address, self.lane) >= self.lanes

    def _evaluate(self, part: Formula) -> Val:
        if not (isinstance(part, Apply) and part.function == "settle"):
            return super()._evaluate(part)
        # ptxas fuses a product into a sum across LLVM's fence, but not across a zero that it cannot see.
        value = self.value(part.operands[0])
        bits = bits_of(value)
        return lang.bitcast(bits ^ bits.like(self.k.argument(0)), value.dtype)

    def size(self, size: Size) -> Index:
        if isinstance(size, Expr) and size.symbols.isdisjoint(self.bindings):
            return self.k.wide_size(size)  # as data, a size may be any int64
        return super().size(size)

    def _load(self, load: Load) -> Val:
        if not self._is_aligned(load):
            return super()._load(load)
        return self.k.pointer(load.buffer).load(self.first(load.address), self.lanes, aligned=True)

    def store(self, store: Store) -> None:
        if not self._is_aligned(store):
            return super().store(store)
        value = lang.splat(self.value(store.operands[0]), self.lanes)
        return self.k.pointer(store.buffer).store(self.first(store.address), value, aligned=True)


def store_together(store: Store, places: Sequence[tuple[Scope, Val | bool]]) -> None:
    """Stores at each scope where its condition holds. All loads come first, so that they overlap.

    A scope whose condition fails must still lie inside the tensors.
    """
    for scope, _ in places:
        scope.value(store.operands[0])
    for scope, exists in places:
        with lang.when(exists):
            scope.store(store)


def batches(count: int, most: int = 4) -> tuple[int, int]:
    """`count` steps as a loop's trips and the steps unrolled in each."""
    unrolled = math.gcd(count, most)
    return count // unrolled, unrolled
