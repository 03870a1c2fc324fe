"""Compiles a Python function as a kernel and calls it on arrays and integers."""

import ctypes

import numpy as np

from oarlock import lang
from oarlock.backends import llvm
from oarlock.linker import Library


def write(body, isa, *arguments):
    module = lang.Module(isa)
    types = [lang.Pointer(a.dtype) if isinstance(a, np.ndarray) else lang.i64 for a in arguments]
    with module.function("kernel", types) as parameters:
        body(*parameters)
    return module.text()


def build(body, isa, *arguments):
    """The kernel as a Python function that takes arguments like these."""
    return link(write(body, isa, *arguments), isa)


def link(text, isa):
    library = Library(llvm.compile_object(text, isa), ["kernel"])

    def call(*arguments):
        words = [a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments]
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(library["kernel"])(*words)

    return call


def run(body, isa, *arguments):
    build(body, isa, *arguments)(*arguments)


def apply(function, isa, *arrays, dtype=None, lanes=None):
    """`function` of each element, `lanes` at a time."""
    lanes = lanes or isa.lanes(np.float32)
    out = np.empty(len(arrays[0]), dtype or arrays[-1].dtype)

    def body(size, result, *inputs):
        with lang.loop(0, size, lanes) as i:
            value = function(*[x.load(i, lanes, size - i) for x in inputs])
            assert value.dtype == out.dtype
            result.store(i, value, size - i)

    run(body, isa, len(out), out, *arrays)
    return out
