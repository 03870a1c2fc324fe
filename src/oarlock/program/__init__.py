"""What a back end hands to the runtime: kernel launches and host calls over buffers of symbolic size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from oarlock.ir import Array, DType, Guard, Node, Shape, Size, Symbol, TensorType, row_major_strides
from oarlock.ir.sizes import total

#: Where a CPU's constants, temporaries, outputs and scratch begin. Inputs are aligned only to their elements.
ALIGNMENT_BYTES = 64


def aligned(size_bytes: int, alignment: int = ALIGNMENT_BYTES) -> int:
    return -(-size_bytes // alignment) * alignment


@dataclass(frozen=True, eq=False)
class Buffer:
    """`count` elements of memory: a constant if it has `data`, else an input, an output or a temporary.

    A `private` buffer lives in each worker's own scratch memory, and only for one launch.
    """

    dtype: DType
    count: Size
    data: Array | None = None
    private: bool = False

    @property
    def size_bytes(self) -> Size:
        return self.count * self.dtype.itemsize


@dataclass(frozen=True)
class View:
    """A tensor's place in a buffer. Strides and offset count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @classmethod
    def allocate(cls, type_: TensorType, data: Array | None = None, private: bool = False) -> View:
        """A row-major tensor in a buffer of its own."""
        return cls(
            Buffer(type_.dtype, type_.count, data, private), type_.shape, row_major_strides(type_.shape)
        )

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def address(self, index: Sequence[Size]) -> Size:
        return self.offset + total(i * stride for i, stride in zip(index, self.strides, strict=True))


@dataclass(frozen=True)
class Work:
    """What a launch does, for profiles and for sharing it out."""

    name: str  # the fused ops, such as "conv+maximum"
    algorithm: str
    operands: tuple[TensorType, ...] = ()
    result: TensorType | None = None
    flops: Size = 0
    traffic_bytes: Size = 0
    where: str = ""
    #: Roughly what all its tasks take on one core, by `machine.costs`; 0 if that is not known.
    cycles: Size = 0


@dataclass(frozen=True)
class Launch:
    """One kernel, run on `tasks` independent pieces of work that the workers share out.

    `code` is an LLVM module that holds nothing of the model but constants, so equal kernels have equal text.
    Every buffer that the kernel touches, apart from the private ones in its scratch, is among `arguments`.
    """

    code: str
    arguments: tuple[Size | Buffer, ...]
    tasks: Size
    scratch_bytes: Size
    work: Work


@dataclass(frozen=True)
class HostCall:
    """An op that runs in Python, through `ir.run_node`. It ends a native segment, and may bind sizes."""

    node: Node
    inputs: tuple[View, ...]
    outputs: tuple[Buffer, ...]  # each holds one row-major result
    regions: tuple[Program, ...] = ()


@dataclass(frozen=True)
class ReadSizes:
    """Gives each symbol the value of an element of a tensor of integers, in row-major order."""

    symbols: tuple[Symbol, ...]
    view: View


Step: TypeAlias = Launch | ReadSizes | HostCall


@dataclass(frozen=True)
class Program:
    """Steps that run in order. Each input and output is row-major and fills a buffer of its own."""

    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    steps: tuple[Step, ...]
    guards: tuple[Guard, ...]


@dataclass(frozen=True)
class Compiled:
    """All that running a graph takes. Each launch's `code` is a key of `objects`."""

    program: Program
    objects: dict[str, Array]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    metadata: dict[str, str]
    state: tuple[Array, ...]
