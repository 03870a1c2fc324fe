"""From a source to machine code: read, optimise, lower and compile, or find all that done in the cache.

The compiler is imported only where it is used, because a start from the cache takes less time than that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from oarlock.backends.cpu.isa import Isa, host_isa
from oarlock.backends.program import HostCall, Launch, Program
from oarlock.errors import Unsupported
from oarlock.frontends import Lengths
from oarlock.ir import Array, Constant, Graph
from oarlock.runtime import archive, disk_cache
from oarlock.runtime.haste import haste
from oarlock.runtime.linking import Assembler, Progress
from oarlock.runtime.memory import join, release_garbage
from oarlock.runtime.options import Options
from oarlock.runtime.sources import FileSource, Source

# Any other OARLOCK_ variable may steer the compiler, and so is part of a model's key.
_HEAVY_BYTES = 2 << 20  # for fewer weights, a collection costs more than it frees


@dataclass(frozen=True)
class Compiled:
    """All that running a graph takes. Each launch's `code` is a key of `objects`."""

    program: Program
    objects: dict[str, Array]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    metadata: dict[str, str]
    state: tuple[Array, ...]


def lower(
    graph: Graph, options: Options, on_launch: Callable[[Launch], object] = lambda launch: None
) -> Program:
    """The kernels, as LLVM text, for a graph that is not optimised any further."""
    if options.target == "cuda":
        from oarlock.backends.cuda import compiler

        return compiler.compile_graph(graph)
    from oarlock.backends.cpu import compile_graph

    return compile_graph(graph, isa_of(options), options.precision, on_launch)


def isa_of(options: Options) -> Isa:
    return options.isa or host_isa()


def build(
    source: Source,
    options: Options,
    values: Mapping[str, Array],
    lengths: Lengths,
    progress: Progress | None = None,
) -> Compiled:
    """The source compiled with `values` for the inputs that its structure depends on, and for `lengths`."""
    if options.target == "cuda":  # its kernels are written, and cached, as shapes call for them
        return _compile(source, options, values, lengths, progress)
    key = _cache_key(source, options, values, lengths) if isinstance(source, FileSource) else None
    contents = disk_cache.load(key) if key else None
    if contents is None:
        try:
            with haste():
                buffers = archive.pack(_compile(source, options, values, lengths, progress))
        except MemoryError:
            raise Unsupported("compiling this model needs more memory than the process may have") from None
        if key:
            disk_cache.store(key, *buffers)
        _tidy(sum(map(len, buffers)))
        contents = join(buffers)
    compiled: Compiled = archive.unpack(contents)
    return compiled


def _cache_key(source: FileSource, options: Options, values: Mapping[str, Array], lengths: Lengths) -> str:
    contents = [(name, array.shape, array.tobytes()) for name, array in values.items()]
    choices = replace(options, threads=None, isa=isa_of(options))
    return disk_cache.key(source.digest, disk_cache.source_fingerprint(), repr((choices, contents, lengths)))


def _compile(
    source: Source,
    options: Options,
    values: Mapping[str, Array],
    lengths: Lengths,
    progress: Progress | None,
) -> Compiled:
    from oarlock import passes

    graph = source.read(values, lengths)
    interface = graph.input_names, graph.output_names, graph.metadata, graph.state
    if options.passes != ():
        graph = passes.optimize(graph, options.passes)
    weight_bytes = sum(node.op.array.nbytes for node in graph.nodes if isinstance(node.op, Constant))
    _tidy(weight_bytes // 8)  # only a large model peaks this early
    if options.target == "cuda":
        return Compiled(lower(graph, options), {}, *interface)
    with Assembler(isa_of(options)) as assembler:
        program = lower(graph, options, lambda launch: assembler.submit(launch.code))
        objects = assembler.finish(progress)
    names = {text: f"kernel {index}" for index, text in enumerate(objects)}
    return Compiled(_renamed(program, names), {names[text]: objects[text] for text in objects}, *interface)


def _tidy(weight_bytes: int) -> None:
    if weight_bytes > _HEAVY_BYTES:
        release_garbage()


def _renamed(program: Program, names: Mapping[str, str]) -> Program:
    """The program with a short name in place of each kernel's text."""
    steps = (
        replace(step, regions=tuple(_renamed(region, names) for region in step.regions))
        if isinstance(step, HostCall)
        else replace(step, code=names[step.code])
        for step in program.steps
    )
    return replace(program, steps=tuple(steps))
