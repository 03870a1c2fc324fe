"""Every kind of kernel compiles for all six platforms, and calls nothing that a platform may lack."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import zoo
from oarlock import frontends, ops
from oarlock.backends import llvm
from oarlock.backends.cpu.evaluator import write_evaluator
from oarlock.backends.cpu.isa import AVX2, AVX512, NEON, SSE42
from oarlock.driver import pipeline
from oarlock.driver.options import Options
from oarlock.driver.sources import GraphSource
from oarlock.ir import Graph, Symbol
from oarlock.object_files import undefined_symbols
from oarlock.program import Launch
from oarlock.testing.random_graphs import random_graph
from tests.backend.test_selection import suppress
from tests.dense.harness import convolution, same
from tests.lang.harness import write
from tests.quantized.support import codes
from tests.quantized.test_narrow_weights import blocks

TRIPLES = {  # on Windows for x86, `load` uses ELF and an exported library COFF
    "x86": [
        "x86_64-unknown-linux-gnu",
        "x86_64-pc-windows-msvc",
        "x86_64-apple-darwin",
        "x86_64-pc-windows-msvc-elf",
    ],
    "arm": ["aarch64-unknown-linux-gnu", "aarch64-pc-windows-msvc", "arm64-apple-darwin"],
}
RECENT_X86 = replace(
    AVX512, features=f"{AVX512.features},+avx512bf16,+avx512vnni", has_bf16_dot=True, has_byte_dot=True
)
RECENT_ARM = replace(
    NEON,
    name="recent neon",
    features="+neon,+dotprod,+bf16,+lse",
    has_byte_dot=True,
    has_bf16_dot=True,
    has_atomic_updates=True,
)
ISAS = [
    replace(isa, triple=t) for isa in (SSE42, AVX2, RECENT_X86, NEON, RECENT_ARM) for t in TRIPLES[isa.arch]
]
QUICK = {"sse4.2 on windows", "avx512 on macos", "recent neon on macos", "neon on windows"}


def name_of(isa):
    return f"{isa} on {isa.system}" + " in ELF" * isa.triple.endswith("-elf")


def on_platforms(quick=()):
    marks = {isa: () if name_of(isa) in quick else pytest.mark.slow for isa in ISAS}
    return pytest.mark.parametrize(
        "isa", [pytest.param(isa, id=name_of(isa), marks=marks[isa]) for isa in ISAS]
    )


def compiled(graph, isa, precision="fp32"):
    """Its algorithms, once each object is found to call only routines and what is allowed."""
    built = pipeline.build(GraphSource(graph), Options(isa=isa, precision=precision), {}, {})
    for code in (*built.objects.values(), *built.routines.values()):
        assert undefined_symbols(code.tobytes()) <= llvm.ALLOWED_SYMBOLS | set(built.routines)
    return " | ".join(step.work.algorithm for step in built.program.all_steps() if isinstance(step, Launch))


def given(*shape, dtype="float32"):
    return ops.parameter("x", dtype, [Symbol(f"n{i}") if n is None else n for i, n in enumerate(shape)])


def picture(channels, dtype="float32"):
    return given(1, None, None, channels, dtype=dtype)


def integer_layer(rng, groups):
    layer = ops.Conv(*ops.window_attributes(4, strides=None, pads=same(3, 3), dilations=None), groups)
    w = ops.constant(codes(rng, (3, 3, 16 // groups, 16), "int8"))
    return lambda x: ops.integer_layer(layer, x, ops.constant(3, "uint8"), w, None)


def functions_of_halves(x):
    y = ops.cast(x, "float64")
    return ops.cast(ops.fmod(ops.exp(y), y) + ops.sin(y) * ops.floor(y) + y**y, "bfloat16")


def suppressed(x):
    boxes, scores = ops.expand_dims(x, 1), ops.swap_axes(x, 1, 2)
    return suppress("greedy")(boxes, scores)[0]


KINDS = {  # the input, a function of it, and a part of an algorithm's name
    "elementwise": lambda rng: (given(None, dtype="float16"), functions_of_halves, ""),
    "softmax": lambda rng: (given(None, None), ops.softmax, ""),
    "sort": lambda rng: (given(None, None), ops.argsort, ""),
    "nonzero": lambda rng: (given(None, None), ops.nonzero, ""),
    "suppression": lambda rng: (given(1, None, 4), suppressed, ""),
    "product": lambda rng: (picture(32), convolution(rng, 32, 16, (1, 1)), "tile"),
    "depthwise": lambda rng: (picture(16), convolution(rng, 16, 16, (3, 3), groups=16), "depthwise"),
    "winograd": lambda rng: (picture(64), convolution(rng, 64, 64, (3, 3), nudge=0.25), "winograd"),
    "attention": lambda rng: (
        given(1, 2, None, 16),
        lambda x: ops.softmax(x @ ops.swap_axes(x, 2, 3)) @ x,
        "blocks of queries",
    ),
    "integers": lambda rng: (picture(16, "uint8"), integer_layer(rng, 1), "int"),
    "depthwise integers": lambda rng: (picture(16, "uint8"), integer_layer(rng, 16), "depthwise"),
    "narrow weights": lambda rng: (
        given(None, 64),
        lambda x: x @ blocks(rng, (64, 128), 4, "uint8", 32, True),
        "blocks of",
    ),
}


@on_platforms(QUICK)
def test_no_kind_of_kernel_needs_a_helper(isa, rng):
    for kind, case in KINDS.items():
        x, function, algorithm = case(rng)
        assert algorithm in compiled(Graph([x], [function(x)]), isa), kind
    x, function, _ = KINDS["product"](rng)
    assert ("bf16" in compiled(Graph([x], [function(x)]), isa, "bf16")) == isa.has_bf16_dot


@on_platforms()
def test_no_random_graph_needs_a_helper(isa):
    for seed in range(20):
        compiled(random_graph(20 * ISAS.index(isa) + seed)[0], isa)


@on_platforms()
def test_no_kernel_of_a_real_model_needs_a_helper(isa):
    assert "strips" in compiled(frontends.read(frontends.locate(zoo.path("v4-det"))), isa)


CALLS = {  # some that the evaluator makes on one system alone
    "linux": {"syscall", "madvise"},
    "macos": {"__ulock_wait", "__ulock_wake"},
    "windows": {"WaitOnAddress", "VirtualAlloc", "CreateThread"},
}


@on_platforms({"sse4.2 on macos", "recent neon on windows"})
def test_the_evaluator_calls_the_targets_system_and_no_other(isa):
    called = undefined_symbols(llvm.compile_object(write_evaluator(isa), isa))
    assert called & set().union(*CALLS.values()) == CALLS[isa.system]


@pytest.mark.parametrize("triple", TRIPLES["x86"] + TRIPLES["arm"])
def test_a_call_to_a_helper_is_noticed(triple):
    isa = replace(SSE42 if triple in TRIPLES["x86"] else NEON, triple=triple)
    body = "%y = frem float %x, %x\n ret float %y"
    with pytest.raises(AssertionError, match="call to ..fmodf?..$"):
        llvm.compile_object(f'target triple = "{triple}"\ndefine float @f(float %x) {{\n{body}\n}}', isa)


@pytest.mark.parametrize(("isa", "instruction"), [(NEON, "stlxr"), (RECENT_ARM, "ldaddal")], ids=str)
def test_arm_updates_a_counter_in_one_instruction_if_it_can(isa, instruction):
    text = write(lambda x: x.atomic_add(1), isa, np.zeros(1, np.int64))
    assert instruction in llvm.assembly(text, isa)
