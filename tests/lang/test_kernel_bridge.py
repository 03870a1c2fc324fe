"""A kernel gets its symbolic sizes and its buffers through the documented calling convention."""

import numpy as np
import pytest

from oarlock import lang
from oarlock.backends.cpu.isa import host_isa
from oarlock.backends.cpu.kernel import Kernel
from oarlock.ir.sizes import Symbol, maximum, minimum, substitute
from oarlock.program import Buffer, Work
from oarlock.program.records import Frame
from tests.lang.harness import link

INDICES = {
    "affine": lambda i, h, w: i * w * 3 + h * w + 5,
    "digits": lambda i, h, w: i // w * h + i % w,
    "negative dividend": lambda i, h, w: (i - h) // 3 + (i - 7) // w,
    "clamped": lambda i, h, w: minimum(maximum(i - 2, 0), h - 1) * (w // 2),
    "no loop symbol": lambda i, h, w: (h + 1) // 2,
}


def copy_of_index(index, h, w):
    i, out, staging = Symbol("i"), Buffer(lang.i64, h * w), Buffer(lang.i64, w, private=True)
    with Kernel(host_isa()) as k, lang.loop(k.begin, k.end) as task:
        k.pointer(staging)[0] = k.index(index(i, h, w), {i: task})
        k.pointer(out)[task] = k.pointer(staging)[0]
        with lang.when(task == 3):
            k.fail(7)
    return k.launch(h * w, Work("test", "loop"))


@pytest.mark.parametrize("case", INDICES)
def test_an_index_matches_the_size_algebra(case):
    h, w = Symbol("h"), Symbol("w")
    launch, sizes = copy_of_index(INDICES[case], h, w), {h: 5, w: 4}
    out, scratch = np.zeros(22, np.int64), np.zeros(substitute(launch.scratch_bytes, sizes), np.uint8)
    words = [
        [out.ctypes.data, 16] if isinstance(a, Buffer) else [substitute(a, sizes)] for a in launch.arguments
    ]
    frame = np.concatenate([[0] * Frame.WORDS, *words])
    registers = np.arange(Frame.WORDS, len(frame))
    link(launch.code, host_isa())(registers, frame, 0, 20, scratch)
    i = Symbol("i")
    assert out[2:].tolist() == [substitute(INDICES[case](i, h, w), {i: n, **sizes}) for n in range(20)]
    assert (frame[Frame.STATUS], frame[Frame.DETAIL], len(scratch)) == (7, registers.ctypes.data, 64)


def test_the_text_does_not_depend_on_which_symbols_a_model_has():
    first = copy_of_index(INDICES["affine"], Symbol("h"), Symbol("w"))
    second = copy_of_index(INDICES["affine"], Symbol("rows") // 2, Symbol("columns") // 4)
    assert first.code == second.code
