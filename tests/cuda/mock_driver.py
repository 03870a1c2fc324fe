"""NVIDIA's own Python bindings, over a mock of the C library that they call.

The bindings' module `driver` takes its C functions from a table in `cydriver`, where each is labelled with
its signature. `install` puts the mock's methods in that table, with those signatures. So the bindings convert
every argument and result as they do on a GPU. Kernels run on the simulator.
"""

import ctypes
import itertools
import re
import sys
import threading
import traceback
from ctypes import c_char_p, c_int, c_uint, c_uint64, c_void_p, py_object
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

from oarlock.driver.cuda import nvidia
from oarlock.program import SYMBOL
from tests.cuda.ptx import grid
from tests.cuda.ptx.kernel import Kernel
from tests.cuda.ptx.memory import allocation

# The numbers and the layouts are those of cuda.h.
OUT_OF_MEMORY, NO_DEVICE, INVALID_PTX, UNKNOWN = 2, 100, 218, 999
PROCESSORS, MAJOR, MINOR, MEMORY_POOLS = 16, 75, 76, 115
ERROR_LOG, ERROR_LOG_BYTES, MOST_SHARED_BYTES, RELEASE_THRESHOLD, NON_BLOCKING = 5, 6, 8, 4, 1
PINNED, ON_DEVICE, RELAXED = 1, 1, 2
_OF_32_BITS = "int|unsigned int|CUdevice|CU[a-zA-Z]+_attribute|CUstreamCaptureMode"

_label = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_redirect = ctypes.PYFUNCTYPE(c_int, py_object, c_void_p)(("PyCapsule_SetPointer", ctypes.pythonapi))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_uint64),
        ("attributes", c_uint64),
        ("attribute_count", c_uint),
    )


@dataclass
class Resource:
    kind: str
    ordinal: int
    contents: object = None


@dataclass
class Contexts(threading.local):
    stack: list = field(default_factory=list)


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


class MockDriver:
    """Three GPUs. A call that breaks one of the driver's rules adds to `faults`."""

    def __init__(self):
        self.gpus = [{PROCESSORS: 132, MAJOR: major, MINOR: 0, MEMORY_POOLS: 1} for major in (9, 8, 12)]
        self.failures, self.log = {}, b""  # the status that a function is to return, and the compiler's log
        self.faults, self.called, self.resources, self.contexts = [], set(), {}, Contexts()
        self._handles, self._callbacks = itertools.count(4096), []

    def install(self):
        """For the rest of this process."""
        assert "cuda.bindings.driver" not in sys.modules
        from cuda.bindings import cydriver

        for name in filter(re.compile("cu[A-Z]").match, dir(type(self))):
            entry = cydriver.__pyx_capi__[name]
            parameters = re.fullmatch(r"CUresult \((.*)\)", _label(entry).decode())[1].split(", ")
            kinds = [c_int if re.fullmatch(_OF_32_BITS, kind) else c_uint64 for kind in parameters]
            self._callbacks.append(ctypes.CFUNCTYPE(c_int, *kinds)(partial(self._call, name)))
            _redirect(entry, ctypes.cast(self._callbacks[-1], c_void_p))
        return self

    def _call(self, name, *arguments):
        self.called.add(name)
        try:
            return self.failures.get(name) or getattr(self, name)(*arguments) or 0
        except Exception:
            self.faults.append(traceback.format_exc())
            return UNKNOWN

    @property
    def current(self):
        assert self.contexts.stack, "no context is current"
        return self.contexts.stack[-1]

    def _create(self, result, kind, contents=None, handle=None):
        put(result, handle := handle or next(self._handles))
        self.resources[handle] = Resource(kind, self.current, contents)

    def _use(self, handle, kind):
        resource = self.resources[handle]
        assert (resource.kind, resource.ordinal) == (kind, self.current)
        return resource

    def _destroy(self, handle, kind):
        self._use(handle, kind)
        del self.resources[handle]

    def _holder(self, address, size_bytes):
        """The GPU whose memory holds these bytes, if any does."""
        for start, resource in self.resources.copy().items():
            if resource.kind == "memory" and start <= address <= start + len(resource.contents) - size_bytes:
                return resource.ordinal
        return None

    def _copy(self, destination, source, size_bytes, on_gpu):
        assert not size_bytes or all(self._holder(at, size_bytes) == self.current for at in on_gpu)
        ctypes.memmove(destination, source, size_bytes)

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGetCount(self, result):
        put(result, len(self.gpus), c_int)

    def cuDeviceGet(self, result, ordinal):
        assert 0 <= ordinal < len(self.gpus)
        put(result, ordinal, c_int)

    def cuDeviceGetAttribute(self, result, attribute, device):
        put(result, self.gpus[device][attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, result, device):
        put(result, device + 1)

    def cuCtxPushCurrent(self, context):
        self.contexts.stack.append(context - 1)

    def cuCtxPopCurrent(self, result):
        put(result, self.contexts.stack.pop() + 1)

    def cuStreamCreate(self, result, flags):
        assert flags == NON_BLOCKING, "its capture would hold up the default stream"
        self._create(result, "stream")

    def cuStreamSynchronize(self, stream):
        assert stream == 0 and self.contexts.stack

    def cuMemPoolCreate(self, result, properties):
        assert (c_int * 4).from_address(properties)[:] == [PINNED, 0, ON_DEVICE, self.current]
        self._create(result, "pool")

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        assert attribute == RELEASE_THRESHOLD
        self._use(pool, "pool").contents = c_uint64.from_address(value).value

    def cuMemAllocFromPoolAsync(self, result, size_bytes, pool, stream):
        assert size_bytes and stream == 0 and self._use(pool, "pool").contents == nvidia._KEPT_BYTES
        memory = allocation(size_bytes)
        self._create(result, "memory", memory, memory.ctypes.data)

    def cuMemFreeAsync(self, address, stream):
        self._destroy(address, "memory")

    def cuMemcpyHtoD(self, destination, source, size_bytes):
        self._copy(destination, source, size_bytes, [destination])

    def cuMemcpyDtoH(self, destination, source, size_bytes):
        self._copy(destination, source, size_bytes, [source])

    def cuMemcpyDtoDAsync(self, destination, source, size_bytes, stream):
        self._copy(destination, source, size_bytes, [destination, source])

    def cuModuleLoadDataEx(self, result, image, count, keys, values):
        options = dict(zip((c_int * count).from_address(keys), (c_uint64 * count).from_address(values)))
        if self.log:
            log = self.log[: options[ERROR_LOG_BYTES] % 2**32 - 1] + b"\0"
            ctypes.memmove(options[ERROR_LOG], log, len(log))
            return INVALID_PTX
        module = SimpleNamespace(kernel=Kernel(ctypes.string_at(image).decode()), shared_bytes=48 << 10)
        return self._create(result, "module", module)

    def cuModuleGetFunction(self, result, module, name):
        assert self._use(module, "module") and ctypes.string_at(name).decode() == SYMBOL
        put(result, module)

    def cuModuleUnload(self, module):
        self._destroy(module, "module")

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == MOST_SHARED_BYTES
        self._use(function, "module").contents.shared_bytes = value

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        config, module = LaunchConfig.from_address(config), self._use(function, "module").contents
        assert config.grid[1:] == config.block[1:] == [1, 1] and extra == config.attribute_count == 0
        assert config.shared_bytes <= module.shared_bytes
        pointers = (c_uint64 * len(module.kernel.parameters)).from_address(parameters)
        words = [ctypes.c_int64.from_address(at).value for at in pointers]
        call = nvidia.Call(module.kernel, config.grid[0], config.block[0], config.shared_bytes, words)
        if config.stream:
            self._use(config.stream, "stream").contents.append((function, call))
        else:
            self._run(function, call)

    def _run(self, function, call):
        assert self._use(function, "module")
        assert {self._holder(word, 1) for word in call.words} <= {None, self.current}
        memory = [
            resource.contents for resource in self.resources.copy().values() if resource.kind == "memory"
        ]
        grid.run(call.kernel, call.blocks, call.threads, call.shared_bytes, call.words, memory)

    def cuStreamBeginCapture(self, stream, mode):
        assert mode == RELAXED and self._use(stream, "stream").contents is None
        self.resources[stream].contents = []

    def cuStreamEndCapture(self, stream, result):
        self._create(result, "graph", self._use(stream, "stream").contents)
        self.resources[stream].contents = None

    def cuGraphInstantiate(self, result, graph, flags):
        self._create(result, "executable", self._use(graph, "graph").contents)

    def cuGraphDestroy(self, graph):
        self._destroy(graph, "graph")

    def cuGraphExecDestroy(self, executable):
        self._destroy(executable, "executable")

    def cuGraphLaunch(self, executable, stream):
        assert stream == 0
        for function, call in self._use(executable, "executable").contents:
            self._run(function, call)
