"""A model's ports, tables and messages as constants of its library. Its names are only ever bytes there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, TypeAlias

from oarlock.errors import BAD_INDEX
from oarlock.exporting import records
from oarlock.exporting.instruction_sets import InstructionSet
from oarlock.exporting.weights import Image
from oarlock.ir import Guard
from oarlock.program import Work
from oarlock.program.records import HOST_FUNCTIONS, Block, Frame, Row
from oarlock.program.table import Check, InputAxis, Table
from oarlock.runtime.ports import Port


class Address(NamedTuple):
    symbol: str


#: A string or bytes stand for their address.
Word: TypeAlias = int | Address | str | bytes


class Data:
    """The LLVM text of constants that point at each other. Equal ones are stored once."""

    def __init__(self) -> None:
        self._symbols: dict[str, str] = {}  # by type and value
        self._functions: dict[str, None] = {}

    def function(self, symbol: str) -> Address:
        self._functions[symbol] = None
        return Address(symbol)

    def record(self, words: Iterable[Word]) -> Address:
        spelt = [f"i64 {self._spell(word)}" for word in words]
        return self._constant(f"[{len(spelt)} x i64] [{', '.join(spelt)}], align 8")

    def listed(self, *lists: Iterable[Iterable[Word]]) -> Iterator[Word]:
        """The length of each list of records, and its address."""
        for entries in map(list, lists):
            yield from (len(entries), self.record(chain.from_iterable(entries)))

    def text(self) -> str:
        constants = (f"@{symbol} = private constant {value}\n" for value, symbol in self._symbols.items())
        return "".join([*constants, *(f"declare hidden void @{symbol}()\n" for symbol in self._functions)])

    def _constant(self, value: str) -> Address:
        return Address(self._symbols.setdefault(value, f"data{len(self._symbols)}"))

    def _spell(self, word: Word) -> str:
        if isinstance(word, str):
            word = word.replace("\0", "\\x00").encode(errors="backslashreplace") + b"\0"
        if isinstance(word, bytes):
            word = self._constant(f'[{len(word)} x i8] c"\\' + word.hex("\\") + '", align 8')
        return f"ptrtoint (ptr @{word.symbol} to i64)" if isinstance(word, Address) else str(int(word))


def description(
    data: Data, inputs: Sequence[Port], outputs: Sequence[Port], metadata: Mapping[str, str]
) -> list[Word]:
    """A `records.Description`, without what is settled when the model is opened."""

    def port(x: Port) -> list[Word]:
        shape = data.record(size if isinstance(size, int) else -1 for size in x.shape)
        size_names = data.record(size if isinstance(size, str) else 0 for size in x.shape)
        return [x.name, records.DTYPE_CODES[x.dtype.name], len(x.shape), shape, size_names]

    return [*data.listed(map(port, inputs), map(port, outputs), metadata.items()), 0, 0]


def plan(
    data: Data,
    instruction_set: InstructionSet,
    table: Table,
    kernels: Mapping[str, str],
    weights: Image,
    inputs: Sequence[Port],
) -> list[Word]:
    """A `records.Plan`. `kernels` gives the symbol for each launch's code."""
    registers: list[Word] = [*table.code.registers]
    registers[Frame.TABLE] = data.record(table.code.words)
    for field, symbol in HOST_FUNCTIONS.items():
        registers[field] = data.function(symbol)
    for row, launch in table.launches.items():
        registers[row + Row.KERNEL] = data.function(kernels[launch.code])
    handed = dict.fromkeys((y.block,) for y in table.outputs)
    lists: list[Iterable[Iterable[Word]]] = [
        zip(registers),
        weights.constants,
        ((y.block, y.offset or Frame.ZERO, y.shape.start, y.dtype.itemsize) for y in table.outputs),
        handed,
        (_check(check, inputs) for check in table.checks),
        ((registers[row + Row.ARGUMENTS], _bad_index(x.work)) for row, x in table.launches.items()),
    ]
    result_words = records.Result.TENSORS + len(handed) * Block.WORDS
    result_words += sum(records.Tensor.WORDS + len(y.shape) for y in table.outputs)
    sizes = weights.size_bytes, weights.checksum, result_words
    return [instruction_set.isa.name, instruction_set.needs, *sizes, *data.listed(*lists)]


def _bad_index(work: Work) -> str:
    return _placed(work.where, BAD_INDEX.format(work.name))


def _check(check: Check, inputs: Sequence[Port]) -> list[Word]:
    relation = " is not " if check.equal else " is less than "
    match check.subject:
        case InputAxis(index, axis):
            shape = ", ".join(map(str, inputs[index].shape))
            subject = f"input {inputs[index].name!r} must have shape [{shape}]: on axis {axis}, "
            return [subject, check.a, relation, check.b]
        case Guard() as guard:
            subject = _placed(guard.where, guard.message)
            return [f"the export cannot take these sizes: {subject}: ", check.a, relation, check.b]
    return [check.subject, Frame.ZERO, 0, Frame.ZERO]


def _placed(where: str, message: str) -> str:
    return f"{where}: {message}" if where else message
