"""Runs a kernel's threads. Those that are at the same basic block run it together, as NumPy arrays."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from oarlock.lang import boolean, i64, u32, u64
from oarlock.lang.types import UNSIGNED
from tests.cuda.ptx.arithmetic import TYPES, bits_of, operation
from tests.cuda.ptx.kernel import access_bytes
from tests.cuda.ptx.memory import FRESH, GlobalMemory, SharedMemory

_THREADS_AT_ONCE = 1 << 14


def run(kernel, blocks, threads, shared_bytes, words, allocations):
    """`words` are the arguments. The kernel may touch those of the allocations that they point into."""
    assert blocks > 0 and threads == kernel.threads
    starts = ((x, x.ctypes.data) for x in allocations)
    given = [x for x, start in starts if any(0 <= word - start < len(x) for word in words)]
    memory = GlobalMemory([*given, *kernel.tables.values()], kernel.smallest_access("global"))
    symbols = dict(zip(kernel.parameters, words, strict=True), shared=0)
    symbols |= {name: table.ctypes.data for name, table in kernel.tables.items()}
    at_once, cell_bytes = _THREADS_AT_ONCE // threads, kernel.smallest_access("shared")
    with np.errstate(all="ignore"):
        for first in range(0, blocks, at_once):
            wave = range(first, min(first + at_once, blocks))
            shared = SharedMemory(wave, threads, shared_bytes, cell_bytes)
            Wave(kernel, wave, symbols, {"global": memory, "shared": shared}).run()
            for region in memory.regions:
                region.check_reads()


@cache
def literal(text):
    """The bits of a float are spelt in hexadecimal after 0f or 0d."""
    number = int(re.sub("^0[fd]", "0x", text).rstrip("U"), 0)
    return np.array([number % 2**64], u64)


class Copy(NamedTuple):
    """Asynchronous copies that have not landed: one for each of some threads."""

    members: np.ndarray
    groups: np.ndarray
    addresses: np.ndarray
    rows: np.ndarray


class Wave:
    """Some blocks of a grid. A register holds an element for each of their threads, or one for all."""

    def __init__(self, kernel, blocks, symbols, memories):
        self.kernel, self.memories = kernel, memories
        self.threads = np.arange(blocks.start * kernel.threads, blocks.stop * kernel.threads)
        self.registers = {name: literal(str(value)) for name, value in symbols.items()}
        self.registers["%ctaid.x"], self.registers["%tid.x"] = divmod(
            self.threads.astype(u32), kernel.threads
        )
        self.copies, self.committed = [], np.zeros(len(self.threads), i64)

    def run(self):
        """The earliest basic block goes first, so that threads which have parted meet again."""
        ready = {0: np.arange(len(self.threads))}
        while ready:
            waiting = {}
            while ready:
                members = ready.pop(at := min(ready))
                for following, part, waits in self._run_block(at, members):
                    queue = waiting if waits else ready
                    if len(part):
                        queue[following] = np.union1d(queue[following], part) if following in queue else part
            for members in waiting.values():
                arrived = np.bincount(members // self.kernel.threads)
                assert not (arrived % self.kernel.threads).any(), "a barrier that only some threads reach"
            self.memories["shared"].region.settle()
            ready = waiting

    def _run_block(self, at, members):
        """Where the threads go next: a basic block, those who go there, and whether through a barrier."""
        block, group = self.kernel.blocks[at], Group(self, members)
        for instruction in block.body:
            group.execute(instruction)
        group.write_back()
        match block.ending:
            case None:
                return [(at + 1, members, False)]
            case _, "bar.sync", ["0"]:
                return [(at + 1, members, True)]
            case _, "ret", []:
                return []
            case guard, _, [label]:
                taken = group.read(guard.lstrip("!") or "1", boolean) != guard.startswith("!")
                taken = np.broadcast_to(taken, members.shape)
                return [(self.kernel.labels[label], members[taken], False), (at + 1, members[~taken], False)]


class Group:
    """The threads of a wave that run one basic block."""

    def __init__(self, wave, members):
        self._wave, self._members, self._threads = wave, members, wave.threads[members]
        self._is_whole = len(members) == len(wave.threads)
        self._values, self._written = {}, set()

    def read(self, operand, dtype):
        """What is wider than `dtype` loses its top."""
        if (x := self._values.get(operand)) is None:
            if (x := self._wave.registers.get(operand)) is None:
                x = literal("-1" if operand[0] == "%" else operand)  # LLVM reads undefined values
            x = self._values[operand] = x if self._is_whole or len(x) == 1 else x[self._members]
        return x.astype(boolean if dtype == boolean else UNSIGNED[dtype.itemsize], copy=False).view(dtype)

    def write(self, register, x):
        """What is narrower than the register is extended by its sign, if it has one."""
        if register != "_":
            dtype = self._wave.kernel.registers[register.rstrip("0123456789")]
            self._values[register] = (x if x.dtype.kind in "iub" else bits_of(x)).astype(dtype, copy=False)
            self._written.add(register)

    def write_back(self):
        registers = self._wave.registers
        for name in self._written & self._wave.kernel.lasting:
            if self._is_whole:
                registers[name] = self._values[name]
            else:
                merged = np.empty(len(self._wave.threads), self._values[name].dtype)
                merged[:] = registers.get(name, literal("-1"))
                merged[self._members] = self._values[name]
                registers[name] = merged

    def execute(self, instruction):
        _, opcode, operands = instruction
        match opcode.split("."), operands:
            case ["ld", "param", kind], [register, parameter]:
                self.write(register, self.read(parameter[1:-1], TYPES[kind]))
            case ["ld", space, *_, kind], [registers, place]:
                memory, size_bytes = self._wave.memories[space], access_bytes(instruction)
                self._unpack(
                    registers, memory.read(self._threads, self._address(place), size_bytes), TYPES[kind]
                )
            case ["st", space, *_, kind], [place, values]:
                self._wave.memories[space].write(
                    self._threads, self._address(place), self._pack(values, TYPES[kind])
                )
            case ["mov", kind], [list() as registers, whole]:
                part = UNSIGNED[TYPES[kind].itemsize // len(registers)]
                self._unpack(registers, self._pack(whole, TYPES[kind]), part)
            case ["mov", kind], [whole, list() as values]:
                part = UNSIGNED[TYPES[kind].itemsize // len(values)]
                self._unpack(whole, self._pack(values, part), TYPES[kind])
            case ["cp", "async", "ca", "shared", "global"], [destination, source, size_bytes, given_bytes]:
                self._start_copy(destination, source, int(size_bytes), given_bytes)
            case ["cp", "async", "commit_group"], []:
                self._wave.committed[self._members] += 1
            case ["cp", "async", "wait_group"], [pending]:
                self._await_copies(int(pending))
            case _, [register, *sources]:
                function, dtypes = operation(opcode)
                self.write(register, function(*(self.read(*x) for x in zip(sources, dtypes, strict=True))))
            case _:
                raise AssertionError(f"the simulator does not know {opcode}")

    def _address(self, place):
        base, offset = re.fullmatch(r"\[([^+]+)(?:\+(.+))?\]", place).groups("0")
        return np.broadcast_to(self.read(base, i64) + int(offset), self._members.shape)

    def _pack(self, operands, dtype):
        """A row of bytes for each thread."""
        operands = [operands] if isinstance(operands, str) else operands
        rows = np.empty((len(operands), len(self._members)), dtype)
        for row, operand in zip(rows, operands, strict=True):
            row[:] = self.read(operand, dtype)
        return rows.T.copy().view(np.uint8)

    def _unpack(self, registers, rows, dtype):
        registers = [registers] if isinstance(registers, str) else registers
        for register, column in zip(registers, rows.view(dtype).T.copy(), strict=True):
            self.write(register, column)

    def _start_copy(self, destination, source, size_bytes, given_bytes):
        """The destination is spoilt at once, and gets its contents only when the copy is awaited."""
        wave, rows = self._wave, np.zeros((len(self._members), size_bytes), np.uint8)
        given = np.broadcast_to(self.read(given_bytes, u32), self._members.shape)
        assert not (given % size_bytes).any(), "the simulator copies all or nothing"
        if (valid := given != 0).any():
            rows[valid] = wave.memories["global"].read(
                self._threads[valid], self._address(source)[valid], size_bytes
            )
        addresses = self._address(destination)
        wave.memories["shared"].write(self._threads, addresses, np.full_like(rows, FRESH))
        wave.copies.append(Copy(self._members, wave.committed[self._members], addresses, rows))

    def _await_copies(self, pending):
        wave, later = self._wave, []
        landed = np.zeros_like(wave.committed)  # how many of each thread's groups
        landed[self._members] = wave.committed[self._members] - pending
        for copy in wave.copies:
            if (lands := copy.groups < landed[copy.members]).any():
                wave.memories["shared"].write(
                    wave.threads[copy.members[lands]], copy.addresses[lands], copy.rows[lands]
                )
            if not lands.all():
                later.append(Copy(*(part[~lands] for part in copy)))
        wave.copies = later
