"""A Paddle program as plain data, the same whichever file format it came from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oarlock.errors import ModelFileError, Unsupported
from oarlock.frontends.mapping import MOST_AXES
from oarlock.ir import BF16, DType
from oarlock.ir.sizes import LARGEST_SIZE

PIR_PREFIX = "pd_op."
_MOST_NESTING = 32

_DTYPES: dict[int, DType] = {
    0: np.dtype(np.bool_),
    1: np.dtype(np.int16),
    2: np.dtype(np.int32),
    3: np.dtype(np.int64),
    4: np.dtype(np.float16),
    5: np.dtype(np.float32),
    6: np.dtype(np.float64),
    20: np.dtype(np.uint8),
    21: np.dtype(np.int8),
    22: BF16,
    36: np.dtype(np.uint16),
    37: np.dtype(np.uint32),
    38: np.dtype(np.uint64),
}


def dtype_of(code: Any) -> DType:
    """The dtype for a legacy type code, a PIR type name or a NumPy dtype."""
    for number, dtype in _DTYPES.items():
        if code == (number if isinstance(code, int) else dtype.name) or code is dtype:
            return dtype
    raise Unsupported(f"Paddle's data type {code!r} is not supported")


@dataclass(frozen=True)
class Variable:
    """A declared tensor. A size of -1 is known only at run time."""

    name: str
    dtype: DType
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        known = [size for size in self.shape[:MOST_AXES] if size > 0]
        if len(self.shape) > MOST_AXES or np.prod(known, dtype=float) > LARGEST_SIZE:
            raise ModelFileError(f"{self.name} declares the absurd shape {list(self.shape[:40])}")


@dataclass(frozen=True)
class Operation:
    """One op. A slot holds variable names; PIR's slots are its positions, "0", "1" and so on."""

    type: str
    inputs: Mapping[str, Sequence[str]]
    outputs: Mapping[str, Sequence[str]]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    blocks: Sequence[Block] = ()

    @property
    def reads(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]

    @property
    def writes(self) -> list[str]:
        return [name for names in self.outputs.values() for name in names]


@dataclass(frozen=True)
class Block:
    """Ops in order. Only PIR's blocks have arguments and results; legacy ones assign to names."""

    ops: Sequence[Operation]
    arguments: Sequence[str] = ()
    results: Sequence[str] = ()

    def walk(self) -> Iterator[Operation]:
        """Every op, those in nested blocks included."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(frozen=True)
class Program:
    """A block with its interface: `outputs` pairs each public name with the variable fetched."""

    block: Block
    inputs: Sequence[Variable]
    outputs: Sequence[tuple[str, str]]
    parameters: Sequence[Variable] = ()
    name: str = "program"
    declared_outputs: Sequence[Variable] = ()  # the file's own idea of the outputs
    vectors: frozenset[str] = frozenset()  # declared as [1], which is how scalars were before Paddle 2.5


def check_nesting(depth: int) -> None:
    if depth > _MOST_NESTING:
        raise ModelFileError(f"its blocks are nested more than {_MOST_NESTING} deep")
