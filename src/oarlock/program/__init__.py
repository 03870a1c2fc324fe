"""What a back end hands to the runtime: steps over buffers of symbolic size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from oarlock.ir import Array, DType, Guard, Node, Shape, Size, Symbol, TensorType, row_major_strides
from oarlock.ir.signature import Signature
from oarlock.ir.sizes import total

#: Where a CPU's constants, temporaries, outputs and scratch begin. Inputs are aligned only to their elements.
ALIGNMENT_BYTES = 64
#: The name of every kernel's function.
SYMBOL = "kernel"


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
    The modules of the routines that it calls follow it.
    Every buffer that the kernel touches, apart from the private ones in its scratch, is among `arguments`.
    """

    code: str
    arguments: tuple[Size | Buffer, ...]
    tasks: Size
    scratch_bytes: Size
    work: Work
    #: If it is given, the only one of its buffers that it writes.
    result: Buffer | None = field(default=None, kw_only=True)

    @property
    def buffers(self) -> list[Buffer]:
        return [argument for argument in self.arguments if isinstance(argument, Buffer)]


@dataclass(frozen=True)
class ReadSizes:
    """Gives each symbol the value of an element of a tensor of integers, in row-major order."""

    symbols: tuple[Symbol, ...]
    view: View

    @property
    def buffers(self) -> list[Buffer]:
        return [self.view.buffer]


@dataclass(frozen=True)
class Draw:
    """Fills a tensor of one uint64 with bits that are new each time."""

    view: View

    @property
    def buffers(self) -> list[Buffer]:
        return [self.view.buffer]


@dataclass(frozen=True)
class Control:
    """A step with programs inside it. Its operands are row-major, and each result fills a buffer."""

    condition: View
    operands: tuple[View, ...]
    results: tuple[View, ...]
    #: The sizes of the results that are known only once it has run.
    binds: tuple[Symbol, ...]

    @property
    def buffers(self) -> list[Buffer]:
        return [view.buffer for view in (self.condition, *self.operands, *self.results)]


@dataclass(frozen=True)
class Branch(Control):
    then: Program
    otherwise: Program


@dataclass(frozen=True)
class Loop(Control):
    """What `ops.While` computes. A state whose output is in its input's buffer is updated in place."""

    body: Program
    carried: int
    varying: tuple[Symbol, ...]


@dataclass(frozen=True)
class Growth:
    """A state is appended to along `axis`, where its buffer has room for `capacity` entries."""

    state: int
    axis: int
    capacity: Symbol


@dataclass(frozen=True)
class HostCall:
    """For a target without an evaluator: an op that runs in Python, through `ir.run_node`."""

    node: Node
    inputs: tuple[View, ...]
    outputs: tuple[Buffer, ...]  # each holds one row-major result
    regions: tuple[Program, ...] = ()

    @property
    def buffers(self) -> list[Buffer]:
        return [*(view.buffer for view in self.inputs), *self.outputs]


Step: TypeAlias = Launch | ReadSizes | Draw | Branch | Loop | HostCall


@dataclass(frozen=True)
class Program:
    """Steps that run in order. Each input and output is row-major and fills a buffer of its own.

    A state that stays in place is the exception: its input and its output are views of one buffer.
    """

    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    steps: tuple[Step, ...]
    guards: tuple[Guard, ...]
    growths: tuple[Growth, ...] = ()  # if it is a loop's body or a stream's step

    def regions(self) -> Iterator[Program]:
        """Itself, and every program inside it."""
        yield self
        for step in self.steps:
            for region in _inside(step):
                yield from region.regions()

    def all_steps(self) -> Iterator[Step]:
        """Each step, followed by those inside it."""
        for step in self.steps:
            yield step
            for region in _inside(step):
                yield from region.all_steps()

    def with_launches(self, change: Callable[[Launch], Launch]) -> Program:
        def changed(step: Step) -> Step:
            match step:
                case Launch():
                    return change(step)
                case Branch():
                    then, otherwise = (region.with_launches(change) for region in _inside(step))
                    return replace(step, then=then, otherwise=otherwise)
                case Loop():
                    return replace(step, body=step.body.with_launches(change))
            return step

        return replace(self, steps=tuple(map(changed, self.steps)))


def _inside(step: Step) -> tuple[Program, ...]:
    match step:
        case Branch():
            return step.then, step.otherwise
        case Loop():
            return (step.body,)
    return step.regions if isinstance(step, HostCall) else ()


@dataclass(frozen=True)
class Compiled:
    """All that running a graph takes. Each launch's `code` is a key of `objects`."""

    program: Program
    objects: dict[str, Array]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    metadata: dict[str, str]
    state: tuple[Array, ...]
    signature: Signature | None = None
    #: The object code that kernels call, by its symbol.
    routines: dict[str, Array] = field(default_factory=dict)
