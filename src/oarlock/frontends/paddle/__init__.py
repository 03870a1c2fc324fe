"""The Paddle front end: two readers make one kind of program, and one set of mappers makes it a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.frontends import Lengths
from oarlock.frontends.files import ModelBytes, ModelFiles, read_bytes
from oarlock.frontends.mapping import located
from oarlock.frontends.paddle import legacy, mappers, pir
from oarlock.frontends.paddle.importer import STRUCTURAL_OPS, to_graph
from oarlock.frontends.paddle.layouts import Layouts
from oarlock.frontends.paddle.parameters import read_parameters
from oarlock.frontends.paddle.program import Block, Operation, Program, Variable
from oarlock.frontends.paddle.registry import OPS
from oarlock.frontends.paddle.variables import changed
from oarlock.ir import Array, Graph, Value

__all__ = [
    "Block",
    "Operation",
    "Program",
    "Variable",
    "apply_op",
    "mappers",
    "parse",
    "read",
    "supported_ops",
    "to_graph",
]


def parse(files: ModelFiles | ModelBytes) -> Program:
    data = read_bytes(files.program)
    with located(str(files.program)):
        return (pir.parse if files.format == "pir" else legacy.parse)(data, files.program.name)


def read(
    files: ModelFiles | ModelBytes, values: Mapping[str, Array] | None = None, lengths: Lengths | None = None
) -> Graph:
    program = parse(files)
    with located(str(files.program)):
        weights = read_parameters(program.parameters, files.parameters, set(changed(program.block)))
        return to_graph(program, weights, values, lengths)


def apply_op(op_type: str, inputs: Mapping[str, Value | Sequence[Value]], **attrs: Any) -> dict[str, Any]:
    """One legacy op on values, by Paddle's names: for each output slot, its value or list of values."""
    slots = {slot: list(given) if isinstance(given, Sequence) else [given] for slot, given in inputs.items()}
    with located(op_type):
        return Layouts().apply(Operation(op_type, {}, {}, attrs), slots)


def supported_ops() -> list[str]:
    """The legacy op types, and PIR's with their dialect in front."""
    return sorted([*OPS.names(), *STRUCTURAL_OPS])
