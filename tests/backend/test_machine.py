"""The description of the machine, and the cost model that it feeds."""

from dataclasses import replace

import numpy as np
import pytest

import oarlock
from oarlock import ops
from oarlock.backends.cpu.isa import host_isa
from oarlock.ir import Symbol, interpret, sizes
from oarlock.machine import core, costs
from tests.backend.harness import graph_of, program_of, whole_numbers
from tests.dense.harness import convolution, same
from tests.systems import on_linux

KB, MB = 1 << 10, 1 << 20

SYSTEMS = {  # a core's threads; the size and the threads of L2 and of L3; what kernels may count on
    "a cache for each core": ("1", ("512K", "1"), ("16384K", "ff"), (512 * KB, 16 * MB)),
    "two threads are one core": (
        "1,00000001",
        ("1280K", "1,00000001"),
        ("12288K", "f"),
        (1280 * KB, 12 * MB),
    ),
    "four cores share L2": ("1", ("2048K", "f"), ("24576K", "ffff"), (512 * KB, 24 * MB)),
    "sizes that are made up": ("1", ("16384K", "1"), ("1048576K", "1"), (2 * MB, 32 * MB)),
    "tiny caches": ("1", ("64K", "1"), ("0K", "1"), (256 * KB, 8 * MB)),
    "sizes that cannot be read": ("1", ("", "1"), ("large", "1"), (MB, 32 * MB)),
    "no thread uses L2": ("1", ("512K", "0"), ("16384K", "1"), (MB, 16 * MB)),
}


@pytest.mark.parametrize("system", SYSTEMS)
@on_linux
def test_cache_sizes_come_from_the_system(system, tmp_path, monkeypatch):
    siblings, *caches, expected = SYSTEMS[system]
    files = {"topology/thread_siblings": siblings}
    for level, (size, threads) in enumerate([("48K", siblings), *caches], 1):
        entries = {"level": level, "size": size, "shared_cpu_map": threads}
        files |= {f"cache/index{level}/{name}": text for name, text in entries.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(core, "FIRST_CPU", tmp_path)
    found = core.Core().with_detected_caches()
    assert (found.l2_bytes, found.l3_bytes) == expected


@on_linux
def test_a_system_that_tells_nothing_leaves_the_typical_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(core, "FIRST_CPU", tmp_path / "missing")
    assert core.Core(l2_bytes=256 * KB).with_detected_caches() == core.Core(l2_bytes=256 * KB)


def test_each_size_of_cache_gets_its_own_code(rng):
    first = convolution(rng, 160, 160, (3, 3), step=1, groups=160, pads=same(3, 3))
    second = convolution(rng, 160, 160, (1, 1), step=1)
    x = whole_numbers(rng, (1, 8, 32, 160))
    graph = graph_of(lambda x: second(ops.relu(first(x))), [x])
    (expected,), kernels = interpret(graph, [x]), []
    for l2_bytes in (128 * KB, 2 * MB):
        model = oarlock.compile(graph, isa=replace(host_isa(), l2_bytes=l2_bytes))
        np.testing.assert_array_equal(model(x), expected)
        kernels.append(len(model.profile({"x0": x})))
    assert kernels == [2, 1]  # the two layers run as a strip only where that fits


N = Symbol("n")
GUESSES = {
    "a number": (7, 7),
    "no elements": (0, 0),
    "a size": (N, 512),
    "a downsampled size": (sizes.ceil_div(N, 32), 16),
    "what is left of a size": (sizes.maximum(N - 1000, 0), 512),
    "a bounded remainder": (sizes.minimum(N - Symbol("m"), 64), 64),
}


@pytest.mark.parametrize("case", GUESSES)
def test_the_guess_at_a_size(case):
    size, expected = GUESSES[case]
    assert costs.guess(size) == expected


def cycles_of(function, shape, symbolic=False):
    program = program_of(function, [shape], symbolic)
    lengths = {size: n for size, n in zip(program.inputs[0].shape, shape) if isinstance(size, Symbol)}
    return sum(sizes.value_at(launch.work.cycles, lengths) for launch in program.steps)


DEAR = {  # each moves about as much memory as a negation
    "powers": lambda x: ops.power(ops.power(x, x), x),
    "sines in a sum": lambda x: ops.reduce_sum(ops.sin(ops.cos(ops.sin(x))), 1),
    "a sort": lambda x: ops.argsort(x, 1),
    "a product": lambda x: x @ ops.constant(np.ones((512, 512), np.float32)),
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("case", DEAR)
def test_a_launch_states_the_cycles_of_its_arithmetic(case, symbolic):
    shape = (300, 512)
    assert cycles_of(DEAR[case], shape, symbolic) > 5 * cycles_of(ops.negative, shape, symbolic) > 0
