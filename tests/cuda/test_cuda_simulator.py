"""The simulator shows the mistakes that a GPU would punish."""

import itertools

import numpy as np
import pytest

from oarlock import lang, ops
from oarlock.backends import llvm
from oarlock.backends.cuda import kernel
from oarlock.backends.cuda.gpu import GLOBAL, Gpu
from oarlock.lang import f32, i32
from oarlock.program import SYMBOL
from tests.cuda.cases import Case
from tests.cuda.ptx import grid
from tests.cuda.ptx.kernel import Kernel
from tests.cuda.ptx.memory import allocation

GPU, BLOCKS, THREADS = Gpu.of(90, 2), 2, 32
PRODUCT = Case(lambda a, b: a @ b, [(70, 160), (160, 64)])


def launched(body):
    """The numbers 0, 1, 2..., one for each thread, after `body(numbers, the thread's index in the grid)`."""
    module, numbers = lang.Module(GPU), allocation(4 * BLOCKS * THREADS)
    with module.function(SYMBOL, [lang.Pointer(i32, GLOBAL)], None, **GPU.kernel_header(THREADS)) as (x,):
        body(x, GPU.block() * THREADS + GPU.thread())
    numbers.view(i32)[:] = np.arange(BLOCKS * THREADS)
    code = Kernel(llvm.assembly(module.text(), GPU))
    grid.run(code, BLOCKS, THREADS, 4 * THREADS, [numbers.ctypes.data], [numbers])
    return numbers.view(i32).tolist()


def reverse(x, i, barrier=GPU.barrier, last=THREADS - 1):
    shared = GPU.shared_memory().view(i32)
    shared[GPU.thread()] = x[i]
    barrier()
    x[i] = shared[last - GPU.thread()]


def reverse_and_reuse(x, i):
    reverse(x, i)
    GPU.shared_memory().view(i32)[GPU.thread()] = i


def barrier_for_some():
    with lang.when(GPU.thread() < 5):
        GPU.barrier()


MISTAKES = {
    "no barrier after a write": (lambda x, i: reverse(x, i, lambda: None), "a read and a write"),
    "no barrier before a write": (reverse_and_reuse, "a read and a write"),
    "a barrier in a branch": (lambda x, i: reverse(x, i, barrier_for_some), "only some threads"),
    "past shared memory": (lambda x, i: reverse(x, i, last=THREADS), "out of bounds"),
    "past an allocation": (lambda x, i: x.store(i + 1, i), "out of bounds"),
    "before an allocation": (lambda x, i: x.store(i - 1, i), "out of bounds"),
    "reading another block's result": (lambda x, i: x.store(i, x[i ^ THREADS]), "a read and a write"),
    "two results in one place": (lambda x, i: x.store(i >> 1, i), "two writes"),
    "one result over another": (lambda x, i: (x.store(i, i), x.store(i ^ 1, i)), "two writes"),
}


def test_threads_pass_values_across_a_barrier():
    assert launched(reverse) == [*range(31, -1, -1), *range(63, 31, -1)]


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_reported(name):
    body, message = MISTAKES[name]
    with pytest.raises(AssertionError, match=message):
        launched(body)


def test_threads_leave_a_loop_each_at_its_own_trip():
    def triangle(x, i):
        total = lang.register(0, i32)
        with lang.loop(x[i] + 1) as trip:
            total.set(total.get() + trip)
        x[i] = total.get()

    assert launched(triangle) == [*itertools.accumulate(range(BLOCKS * THREADS))]


def test_a_nan_loses_its_payload():
    def through_a_product(x, i):
        x[i] = lang.bitcast(lang.bitcast(x[i] | -(2**22), f32) * 3, i32)

    assert set(launched(through_a_product)) == {0x7FFFFFFF}


def test_a_product_without_its_barriers_is_a_race(simulator, monkeypatch):
    monkeypatch.setattr(Gpu, "barrier", lambda self: None)
    with pytest.raises(AssertionError, match="a race"):
        PRODUCT.check()


def test_waiting_for_one_group_of_copies_too_few_is_a_race(simulator, monkeypatch):
    wait = Gpu.await_copies
    monkeypatch.setattr(Gpu, "await_copies", lambda self, pending: wait(self, pending + 1))
    with pytest.raises(AssertionError, match="a race"):
        PRODUCT.check()


def test_a_misaligned_vector_is_reported(simulator, monkeypatch):
    monkeypatch.setattr(kernel, "aligned_lanes", lambda *_: 16)
    with pytest.raises(AssertionError, match="misaligned"):
        Case(lambda x: -ops.narrow(x, 0, 1, 2), [(4,)], free=0).check("int16")
