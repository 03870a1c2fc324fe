"""The object files of an exported library: kernels, the runtime, and data with the public functions."""

from __future__ import annotations

import hashlib
import re
from dataclasses import replace
from functools import partial

from oarlock import lang
from oarlock.backends import llvm
from oarlock.backends.cpu.evaluator.words import WORDS
from oarlock.backends.cpu.isa import Isa
from oarlock.driver import pipeline
from oarlock.driver.assembling import Assembler, Progress
from oarlock.driver.options import Options
from oarlock.exporting import data
from oarlock.exporting.data import Address, Data, Word
from oarlock.exporting.instruction_sets import InstructionSet
from oarlock.exporting.native import write_runtime
from oarlock.exporting.native.messages import TEXT
from oarlock.exporting.records import INTERFACE_VERSION, Shared
from oarlock.exporting.weights import WeightsWriter
from oarlock.ir import Graph
from oarlock.lang import i32, i64
from oarlock.program import SYMBOL, Launch, Program
from oarlock.program.records import Pool
from oarlock.program.table import Table
from oarlock.runtime.ports import Port


class Library:
    """Gathers a graph's program for each instruction set, the best last, and writes their weights."""

    def __init__(self, graph: Graph, options: Options, weights: WeightsWriter) -> None:
        self._graph, self._options, self._weights = graph, options, weights
        self._data, self._plans = Data(), list[list[Word]]()
        self._objects: list[bytes] = []
        self._inputs, self._outputs = (
            [Port.of(name, x.shape, x.dtype) for name, x in zip(*edge, strict=True)]
            for edge in ((graph.input_names, graph.inputs), (graph.output_names, graph.outputs))
        )
        #: The size of each instruction set's object files, the best first.
        self.code_bytes: dict[str, int] = {}

    def add(self, instruction_set: InstructionSet, progress: Progress | None) -> Program:
        isa, graph, symbols = instruction_set.isa, self._graph, dict[str, str]()
        with Assembler(isa) as assembler:

            def submit(launch: Launch) -> None:
                if launch.code not in symbols:
                    symbols[launch.code], text = _renamed(launch.code, isa)
                    assembler.submit(text)

            program = pipeline.lower(graph, replace(self._options, isa=isa), submit)
            objects = [code.tobytes() for found in assembler.finish(progress) for code in found.values()]
        self._objects += objects
        self.code_bytes = {isa.name: sum(map(len, objects)), **self.code_bytes}
        table = Table.of(program)
        image = self._weights.add(table.constants)
        self._plans.insert(0, data.plan(self._data, instruction_set, table, symbols, image, self._inputs))
        return program

    def finish(self, name: str, baseline: Isa) -> list[bytes]:
        runtime = _hidden(write_runtime(baseline))
        shared = f"oarlock_pool_{_digest(runtime)}"  # only the same code may share it
        plans = self._data.listed(self._plans)
        described = data.description(self._data, self._inputs, self._outputs, self._graph.metadata)
        export = self._data.record([*described, self._weights.finish(), Address(shared), shared, *plans])
        public = "dllexport" if baseline.system == "windows" else ""
        pool = f"@{shared} = {public} global [{Shared.POOL + Pool.WORDS} x i64] zeroinitializer, align 128\n"
        interface = _interface(name, baseline, export, public) + pool + self._data.text()
        with Assembler(baseline) as assembler:
            assembler.submit(runtime)
            own = llvm.compile_object(interface, baseline)
            return [own, assembler.finish()[0][runtime].tobytes(), *self._objects]


def _interface(name: str, baseline: Isa, export: Address, public: str) -> str:
    """The functions that the header declares."""
    module = lang.Module(baseline)
    function = partial(module.function, convention=public)
    with function(f"{name}_version", [], i32):
        lang.ret(lang.const(INTERFACE_VERSION, i32))
    with function(f"{name}_open", [TEXT, i64, WORDS, TEXT], i32) as arguments:
        lang.ret(lang.call("open_model", i32, f"ptr @{export.symbol}", *arguments))
    with function(f"{name}_describe", [i64], i64) as (model,):
        lang.ret(model)
    with function(f"{name}_run", [WORDS, WORDS, i64, WORDS, TEXT], i32) as arguments:
        lang.ret(lang.call("run_model", i32, *arguments))
    with function(f"{name}_free", [WORDS]) as arguments:
        lang.call("free_outputs", None, *arguments)
    with function(f"{name}_close", [WORDS]) as arguments:
        lang.call("close_model", None, *arguments)
    return module.text()


def _renamed(kernel: str, isa: Isa) -> tuple[str, str]:
    """A kernel's symbol and text, once it and its routines have names that no other code in a library has."""
    for routine in lang.split_modules(kernel)[1]:
        kernel = kernel.replace(routine, f"{routine}_{_digest(isa.name)}")
    symbol = f"{SYMBOL}_{_digest(isa.name + kernel)}"
    return symbol, _hidden(kernel.replace(f"@{SYMBOL}(", f"@{symbol}(", 1))


def _hidden(module: str) -> str:
    """So that the functions of two libraries in a process do not stand in for each other."""
    return re.sub(r"^define (?!hidden)", "define hidden ", module, flags=re.MULTILINE)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
