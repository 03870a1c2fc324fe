"""Instructions for the evaluator as they are written: registers, jumps, and the arithmetic of sizes."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from oarlock.ir.sizes import Binary, Expr, Size, Symbol, inner_first, terms_of
from oarlock.program.records import LINE, Frame, Opcode

_OPCODES = {"floor_divide": Opcode.FLOOR_DIVIDE, "minimum": Opcode.MINIMUM, "maximum": Opcode.MAXIMUM}
_LARGEST = 2**63 - 1


class Code:
    """`words` is the table, and `registers` a frame as it is before its first run."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.registers = [0] * Frame.WORDS
        self.symbols: dict[Symbol, int] = {}
        self._numbers = {0: Frame.ZERO}
        self._sizes: dict[Expr, int] = {}  # those that are worked out on every way to this point
        self._history: list[Expr] = []
        self._reads: dict[int, None] = {}

    def new(self, count: int = 1) -> int:
        """The first of some new registers."""
        self.registers += [0] * count
        return len(self.registers) - count

    def emit(self, opcode: Opcode, *operands: int) -> int:
        """Returns where its first operand is."""
        self.words += opcode, 2 + len(operands), *operands
        return len(self.words) - len(operands)

    def read(self, register: int) -> int:
        """Notes that the block being `remembered` depends on a register."""
        self._reads[register] = None
        return register

    def __getitem__(self, size: Size) -> int:
        """The register that holds `size`, which is worked out here if it has not been yet."""
        if not isinstance(size, Expr):
            if size not in self._numbers:
                self._numbers[size] = self.new()
                self.registers[-1] = max(-_LARGEST - 1, min(int(size), _LARGEST))
            return self._numbers[size]
        if isinstance(size, Symbol):
            return self.read(self.symbols[size])
        if size not in self._sizes:
            for atom in inner_first(size, self._sizes.__contains__):
                self._work_out(atom)
        if size not in self._sizes:
            self._work_out(size)
        return self.read(self._sizes[size])

    def _work_out(self, size: Expr) -> None:
        if isinstance(size, Binary) and size.function in _OPCODES:
            opcode, operands = _OPCODES[size.function], [self[size.left], self[size.right]]
        else:
            opcode, operands = Opcode.POLYNOMIAL, []
            terms = terms_of(size.left + size.right if isinstance(size, Binary) else size)
            for factors, coefficient in terms.items():
                operands += *_in_two_forms(coefficient), len(factors), *map(self.__getitem__, factors)
        self._sizes[size] = self.new()
        self._history.append(size)
        self.emit(opcode, self._sizes[size], *operands)

    def variable(self, symbol: Symbol) -> int:
        """The register of a symbol that is about to get a value. What followed from its last is forgotten."""
        if symbol not in self.symbols:
            self.symbols[symbol] = self.new()
        else:
            self._sizes = {size: at for size, at in self._sizes.items() if symbol not in size.symbols}
        return self.symbols[symbol]

    @contextmanager
    def unless_at_most(self, a: int, b: int = Frame.ZERO) -> Iterator[None]:
        """The body runs only if a > b."""
        target = self.emit(Opcode.JUMP, 0, a, b)
        with self._forgotten():
            yield
        self.words[target] = len(self.words)

    @contextmanager
    def on_own_thread(self) -> Iterator[None]:
        """The body runs beside other code, which shares no size and no cache line with its registers."""
        numbers, self._numbers = self._numbers, {0: Frame.ZERO}
        self.new(LINE)
        with self._forgotten():
            yield
        self.emit(Opcode.END)
        self._numbers = numbers

    @contextmanager
    def _forgotten(self) -> Iterator[None]:
        known = len(self._history)
        yield
        while len(self._history) > known:
            self._sizes.pop(self._history.pop(), None)

    def jump(self, target: int) -> None:
        self.emit(Opcode.JUMP, target, Frame.ZERO, Frame.ZERO)

    @contextmanager
    def remembered(self) -> Iterator[None]:
        """The body, which has no jumps, is skipped while the older registers that it reads stay the same."""
        outer, self.words, self._reads, first_own = self.words, [], {}, len(self.registers)
        yield
        body, self.words = self.words, outer
        if body:
            pairs = [word for read in self._reads if read < first_own for word in (read, self.new())]
            flag = self.new()
            target = self.emit(Opcode.SKIP, 0, flag, *pairs)
            self.words += body
            self.emit(Opcode.MOVE, flag, self[1])
            self.words[target] = len(self.words)


def _in_two_forms(coefficient: int) -> tuple[int, int]:
    """Modulo 2^64, which is exact, and as the bits of a float64, which shows an overflow."""
    rough = float(max(-(2**512), min(coefficient, 2**512)))
    return (coefficient + 2**63) % 2**64 - 2**63, struct.unpack("q", struct.pack("d", rough))[0]
