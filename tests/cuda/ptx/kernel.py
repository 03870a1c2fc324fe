"""A module of PTX, as LLVM writes it, read into basic blocks."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from oarlock.program import SYMBOL
from tests.cuda.ptx.arithmetic import TYPES
from tests.cuda.ptx.memory import allocation

_OPERAND = re.compile(r"\{[^}]*\}|[^,\s]+")
_REGISTER = re.compile(r"%[a-z]+\d+")
_ENDINGS = "bra", "bra.uni", "bar.sync", "ret"


class Instruction(NamedTuple):
    guard: str  # a predicate, perhaps after a "!"
    opcode: str
    operands: list  # a vector is a list


@dataclass
class BasicBlock:
    body: list = field(default_factory=list)
    ending: Instruction | None = None  # without one, the next block follows


def access_bytes(instruction):
    """Of a load, a store or a copy."""
    *_, lanes, kind = instruction.opcode.split(".")
    if instruction.opcode.startswith("cp."):
        return int(instruction.operands[2])
    return TYPES[kind].itemsize * int(lanes[1] if re.fullmatch(r"v\d", lanes) else 1)


class Kernel:
    def __init__(self, ptx):
        head, body = re.fullmatch(
            r"(.*?)^\{(.*)^\}\s*", re.sub("//.*", "", ptx), re.DOTALL | re.MULTILINE
        ).groups()
        assert f".entry {SYMBOL}(" in head
        self.parameters = re.findall(r"\.param .* (\w+)", head)
        self.threads = int(re.search(r"\.reqntid (\d+)", head)[1])
        self.registers = {name: TYPES[kind] for kind, name in re.findall(r"\.reg \.(\w+)\s+(%\w+)<", body)}
        self.tables = {}
        for name, size_bytes, numbers in re.findall(r"\.global .* \.b8 (\w+)\[(\d+)\](?: = \{(.*)\})?", head):
            table = self.tables[name] = allocation(int(size_bytes))
            given = np.fromstring(numbers, np.uint8, sep=",")
            table[: len(given)], table[len(given) :] = given, 0

        self.blocks, self.labels = [BasicBlock()], {}
        #: The registers whose values outlive a basic block.
        self.lasting, written = set(), set()
        for label, guard, opcode, rest in re.findall(
            r"^(\S+):|^\s+(?:@(\S+)\s+)?([a-z][\w.]*)(.*);", body, re.MULTILINE
        ):
            if label or self.blocks[-1].ending:
                self.blocks.append(BasicBlock())
                written = set()
            if label:
                self.labels[label] = len(self.blocks) - 1
                continue
            texts = _OPERAND.findall(rest)
            results = 0 if opcode.startswith(("st.", "cp.")) else 1
            self.lasting |= set(_REGISTER.findall(" ".join([guard, *texts[results:]]))) - written
            written.update(_REGISTER.findall("".join(texts[:results])))
            operands = [_OPERAND.findall(text[1:-1]) if text[0] == "{" else text for text in texts]
            if opcode in _ENDINGS:
                self.blocks[-1].ending = Instruction(guard, opcode, operands)
            else:
                self.blocks[-1].body.append(Instruction(guard, opcode, operands))
            assert not guard or opcode == "bra", f"the simulator cannot predicate {opcode}"

    def smallest_access(self, space):
        instructions = (instruction for block in self.blocks for instruction in block.body)
        return min((access_bytes(i) for i in instructions if f".{space}" in i.opcode), default=1)
