"""A routine is written once for each of its forms, and lasts as long as a kernel that calls it."""

import ctypes
import gc

import numpy as np
import pytest

from oarlock import lang
from oarlock.backends import llvm
from oarlock.backends.cpu.isa import host_isa
from oarlock.driver.assembling import Assembler
from oarlock.program import SYMBOL
from oarlock.runtime import linking
from tests.lang.harness import write


@lang.routine
def scale(x, factor):
    x[0] = x[0] * factor


CALLS = {  # the factors of a kernel's calls, given a run-time value; and the routines that they need
    "one number twice": (lambda n: [3, 3], 1),
    "two numbers": (lambda n: [3, 5], 2),
    "an int and the equal float": (lambda n: [3, 3.0], 2),
    "two values": (lambda n: [n, lang.as_val(5)], 1),
    "values of two dtypes": (lambda n: [n, lang.cast(n, lang.i32)], 2),
}


def kernel_text(factors):
    def body(x, n):
        for factor in factors(n):
            scale(x, factor)

    return write(body, host_isa(), np.ones(1, "int64"), 0)


def linked(*texts):
    with Assembler(host_isa()) as assembler:
        for text in texts:
            assembler.submit(text)
        objects, routines = assembler.finish()
    return [*linking.link(objects, routines).values()], routines


def product(kernel, n):
    x = np.ones(1, "int64")
    ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(kernel[SYMBOL])(x.ctypes.data, n)
    return x[0]


@pytest.mark.parametrize("name", CALLS)
def test_each_form_has_one_routine(name):
    factors, count = CALLS[name]
    assert len(lang.split_modules(kernel_text(factors))[1]) == count


def test_kernels_share_a_routine_that_outlives_the_first_of_them():
    (first, second), routines = linked(kernel_text(lambda n: [n, 3]), kernel_text(lambda n: [n, n]))
    assert (product(first, 7), len(routines)) == (21, 2)
    del first
    gc.collect()
    assert product(second, 7) == 49


def test_a_listing_shows_the_routines():
    text = kernel_text(lambda n: [n])
    (symbol,) = lang.split_modules(text)[1]
    assert f"{symbol}:" in llvm.assembly(text, host_isa())
