"""Threads compile at once, and a fork in the middle of it leaves the child able to compile."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from oarlock.backends import llvm
from oarlock.backends.cpu.isa import host_isa
from oarlock.lang.elementwise import FUNCTIONS
from tests.lang.harness import apply, write
from tests.systems import on_posix


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@on_posix
def test_compiling_from_threads_across_a_fork():
    isa, x = host_isa(), np.ones(4, np.float32)
    text = write(lambda x: x.store(0, FUNCTIONS["sin"](x.load(0, 4))), isa, x)
    with ThreadPoolExecutor(4) as pool:
        objects = pool.map(llvm.compile_object, [text] * 24, [isa] * 24)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(int(apply(FUNCTIONS["negative"], isa, x)[0] != -1))
        assert set(objects) == {llvm.compile_object(text, isa)}
    assert os.waitpid(child, 0)[1] == 0
