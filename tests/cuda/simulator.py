"""A stand-in for the driver. It interprets the PTX that a GPU would get: see the folder `ptx`."""

import ctypes
import threading
import weakref

from oarlock.backends import llvm
from oarlock.backends.cuda.gpu import Gpu
from tests.cuda.ptx import grid
from tests.cuda.ptx.kernel import Kernel
from tests.cuda.ptx.memory import allocation

MOST_THREADS, MOST_SHARED_BYTES = 1024, 99 << 10


class SimulatedDriver:
    """It has as many processors as an H100."""

    def __init__(self):
        self.ordinal, self.gpu = 0, Gpu.of(90, 132)
        self.graphs = 0
        self._lock, self._memory = threading.RLock(), weakref.WeakKeyDictionary()

    def __enter__(self):
        self._lock.acquire()

    def __exit__(self, *error):
        self._lock.release()

    def allocate(self, owner, size_bytes):
        self._memory[owner] = memory = allocation(size_bytes)
        return memory.ctypes.data

    def write(self, address, source):
        self.copy(address, source.ctypes.data, source.nbytes)

    def read(self, destination, address):
        self.copy(destination.ctypes.data, address, destination.nbytes)

    def copy(self, destination, source, size_bytes):
        ctypes.memmove(destination, source, size_bytes)

    def load(self, launch):
        assert launch.scratch_bytes <= MOST_SHARED_BYTES and launch.threads <= MOST_THREADS
        return Kernel(llvm.assembly(launch.code, self.gpu))

    def launcher(self, call):
        return lambda: grid.run(
            call.kernel, call.blocks, call.threads, call.shared_bytes, call.words, [*self._memory.values()]
        )

    def record(self, calls):
        self.graphs += 1
        launches = [self.launcher(call) for call in calls]
        return lambda: [launch() for launch in launches]

    def synchronize(self):
        pass
