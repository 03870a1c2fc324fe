"""Loops, branches and registers compute what the same Python computes."""

import random

import numpy as np
import pytest

from oarlock import lang
from oarlock.backends.cpu.isa import host_isa
from oarlock.lang import loop, otherwise, register, when
from tests.lang.harness import build, run, write

RANGES = [(0, 0, 1), (5, 2, 1), (3, 4, 1), (0, 10, 3), (-4, 4, 2), (9, -1, -2), (0, 3, 8)]


@pytest.mark.parametrize("known", [True, False], ids=["int bounds", "run-time bounds"])
@pytest.mark.parametrize(("start", "stop", "step"), RANGES)
def test_a_loop_visits_its_range(start, stop, step, known):
    def body(out, a, b):
        at = register(out + 1)
        with loop(*((start, stop) if known else (a, b)), step) as i:
            at.get()[0] = i
            at.set(at.get() + 1)
        at.get()[0] = 99

    out = np.zeros(12, np.int64)
    run(body, host_isa(), out, start, stop)
    expected = [0, *range(start, stop, step), 99]
    assert out.tolist() == expected + [0] * (12 - len(expected))


def random_block(rng, depth, may_break):
    """Statements over four registers, as (kind, register, register, number, blocks...)."""
    kinds = ["add", "set"] + ["break"] * may_break
    kinds += ["when", "either", "known", "loop", "while"] * (depth > 0)
    block = []
    for kind in rng.choices(kinds, k=rng.randint(1, 3)):
        breaks = {"loop": False, "while": True}.get(kind, may_break)
        inner = [random_block(rng, depth - 1, breaks) for _ in range(2 * (depth > 0))]
        block.append((kind, rng.randrange(4), rng.randrange(4), rng.randrange(4), *inner))
    return block


def interpret(block, r):
    """Returns whether the block ended in a break."""
    for kind, a, b, n, *inner in block:
        holds = bool(n % 2) if kind == "known" else r[a] % 3 < r[b] % 4
        if kind in ("add", "set"):
            r[a] = ((r[a] + 2) * 3 - r[b]) % 1001 if kind == "add" else n
        elif kind in ("loop", "while"):
            for _ in range(r[b] % 3 if a % 2 else n):
                if interpret(inner[0], r):
                    break
        elif holds if kind == "break" else (holds or kind != "when") and interpret(inner[not holds], r):
            return True
    return False


def emit(block, r):
    for kind, a, b, n, *inner in block:
        if kind in ("add", "set"):
            r[a].set(((r[a].get() + 2) * 3 - r[b].get()) % 1001 if kind == "add" else n)
        elif kind == "loop":
            with loop(r[b].get() % 3 if a % 2 else n):
                emit(inner[0], r)
        elif kind == "while":
            left = register(r[b].get() % 3 if a % 2 else n)
            with lang.while_loop(lambda left=left: left.get() > 0):
                left.set(left.get() - 1)
                emit(inner[0], r)
        elif kind == "break":
            lang.break_if(r[a].get() % 3 < r[b].get() % 4)
        else:
            with when(bool(n % 2) if kind == "known" else r[a].get() % 3 < r[b].get() % 4):
                emit(inner[0], r)
            if kind != "when":
                with otherwise():
                    emit(inner[1], r)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_match_python(seed):
    rng = random.Random(seed)
    program = random_block(rng, 3, False)

    def body(state):
        registers = [register(state[n]) for n in range(4)]
        emit(program, registers)
        for n, r in enumerate(registers):
            state[n] = r.get()

    kernel = build(body, host_isa(), np.zeros(4, np.int64))
    for _ in range(8):
        expected = rng.choices(range(100), k=4)
        state = np.array(expected)
        kernel(state)
        interpret(program, expected)
        assert state.tolist() == expected


def test_ret_leaves_the_function_from_inside_a_loop():
    def body(out):
        with loop(8) as i:
            with when(i == 3):
                lang.ret()
            out[i] = 1

    out = np.zeros(8, np.int8)
    run(body, host_isa(), out)
    assert out.tolist() == [1, 1, 1, 0, 0, 0, 0, 0]


def test_invariant_index_work_is_written_once_before_the_loop():
    def body(out, rows, stride):
        with loop(rows) as i:
            out[rows * stride + i] = 0
            out[rows * stride + (i + 2) * 1 + 0] = 1

    text = write(body, host_isa(), np.zeros(1, np.float32), 0, 0)
    assert text.count(" mul ") == 1
    assert text.index(" mul ") < text.index(" phi ")
    assert text.count("getelementptr float") == 1  # the 2 became a displacement
    assert text == write(body, host_isa(), np.zeros(1, np.float32), 0, 0)
