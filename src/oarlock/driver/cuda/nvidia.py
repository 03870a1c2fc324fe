"""The calls to NVIDIA's driver. Every status is checked, and all work goes to the default stream."""

from __future__ import annotations

import threading
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from oarlock.backends import llvm
from oarlock.backends.cuda.gpu import OLDEST, Gpu
from oarlock.backends.cuda.kernel import GridLaunch
from oarlock.driver import disk_cache
from oarlock.errors import InputError, OarlockError
from oarlock.importing import importing
from oarlock.ir import Array
from oarlock.program import SYMBOL
from oarlock.runtime.memory import address_of

_KEPT_BYTES = 1 << 30  # freed memory that the driver holds on to for the next run
_LOG_BYTES = 16 << 10  # for what the driver says of a kernel that it rejects
_USE_THE_CPU = 'or use target="cpu"'


class Call:
    """A kernel with its grid and its arguments, each in a 64-bit word that may change between launches."""

    def __init__(
        self, kernel: Any, blocks: int, threads: int, shared_bytes: int, words: Sequence[int]
    ) -> None:
        self.kernel, self.blocks, self.threads, self.shared_bytes = kernel, blocks, threads, shared_bytes
        self.words = array("q", words)
        start = self.words.buffer_info()[0]
        self.pointers = array("q", range(start, start + 8 * len(words), 8))


class Kernel:
    """A loaded function. Its module goes with it."""

    def __init__(self, function: Any) -> None:
        self.function = function


class Driver:
    """A GPU and its primary context, which other libraries share. Methods are called inside `with driver`."""

    def __init__(self, ordinal: int) -> None:
        try:
            with importing:
                from cuda.bindings import driver as cu
        except ImportError:
            hint = f"pip install 'oarlock[cuda]', {_USE_THE_CPU}"
            raise OarlockError('target="cuda" needs the package cuda-bindings', hint) from None
        self.ordinal, self._cu, self._lock = ordinal, cu, threading.RLock()
        device = self._find_device()
        self.gpu = self._describe(device)
        self._context, self._stream = self._check(cu.cuDevicePrimaryCtxRetain(device)), cu.CUstream(0)
        with self:
            self._recorder = self._check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
            self._pool = self._new_pool()

    def _find_device(self) -> Any:
        try:
            self._check(self._cu.cuInit(0))
        except (OarlockError, RuntimeError, OSError) as error:
            message = f'target="cuda" found no NVIDIA driver or no GPU: {str(error).splitlines()[0]}'
            raise OarlockError(message, f"see whether nvidia-smi lists one, {_USE_THE_CPU}") from None
        if self.ordinal >= (count := self._check(self._cu.cuDeviceGetCount())):
            hint = "they are numbered from 0, among those that CUDA_VISIBLE_DEVICES leaves"
            raise OarlockError(f"there is no GPU {self.ordinal}: this process sees {count}", hint)
        return self._check(self._cu.cuDeviceGet(self.ordinal))

    def _describe(self, device: Any) -> Gpu:
        """Refuses a GPU that lacks what the kernels and the plans need."""

        def attribute(name: str) -> int:
            key = getattr(self._cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._check(self._cu.cuDeviceGetAttribute(key, device)))

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        if 10 * major + minor < OLDEST:
            message = f"GPU {self.ordinal} has compute capability {major}.{minor}"
            raise OarlockError(message, f"use 8.0 or later, {_USE_THE_CPU}")
        if not attribute("MEMORY_POOLS_SUPPORTED"):
            message = f"GPU {self.ordinal} has no memory pools, which Oarlock allocates from"
            raise OarlockError(message, f"use a GPU and a driver that have cudaMallocAsync, {_USE_THE_CPU}")
        return Gpu.of(10 * major + minor, attribute("MULTIPROCESSOR_COUNT"))

    def _new_pool(self) -> Any:
        cu, properties = self._cu, self._cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        pool = self._check(cu.cuMemPoolCreate(properties))
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._check(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_KEPT_BYTES)))
        return pool

    def _check(self, reply: tuple[Any, ...]) -> Any:
        """The result of a call, which follows its status."""
        if status := reply[0]:
            if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
                raise InputError(f"GPU {self.ordinal} is out of memory", hint="use a smaller input or batch")
            raise OarlockError(f"the CUDA driver reports {status.name}")
        return reply[-1]

    def __enter__(self) -> None:
        """Takes the GPU for this thread: runs share an arena, so they take turns."""
        self._check(self._cu.cuCtxPushCurrent(self._context))
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()
        self._check(self._cu.cuCtxPopCurrent())

    def _release_with(self, owner: object, release: Callable[..., Any], *arguments: Any) -> None:
        """Once the GPU has failed, or in a forked child, there is nothing to release or to report."""

        def finish() -> None:
            if not self._cu.cuCtxPushCurrent(self._context)[0]:
                release(*arguments)
                self._cu.cuCtxPopCurrent()

        weakref.finalize(owner, finish).atexit = False

    def allocate(self, owner: object, size_bytes: int) -> int:
        """The address of memory that lasts as long as `owner`."""
        pointer = self._check(self._cu.cuMemAllocFromPoolAsync(max(size_bytes, 1), self._pool, self._stream))
        self._release_with(owner, self._cu.cuMemFreeAsync, pointer, self._stream)
        return int(pointer)

    def write(self, address: int, source: Array) -> None:
        self._check(self._cu.cuMemcpyHtoD(address, address_of(source), source.nbytes))

    def read(self, destination: Array, address: int) -> None:
        self._check(self._cu.cuMemcpyDtoH(address_of(destination), address, destination.nbytes))

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        self._check(self._cu.cuMemcpyDtoDAsync(destination, source, size_bytes, self._stream))

    def load(self, launch: GridLaunch) -> Kernel:
        """Compiles its LLVM text to PTX, and the driver that to machine code. It needs no `with`."""
        cu, key = self._cu, disk_cache.key(launch.code, repr(self.gpu), llvm.VERSION)
        ptx = disk_cache.cached(key, lambda: llvm.assembly(launch.code, self.gpu).encode())
        log, option = bytearray(_LOG_BYTES), cu.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        self._check(cu.cuCtxPushCurrent(self._context))
        try:
            module = self._check(cu.cuModuleLoadDataEx(ptx + b"\0", len(options), options, [log, len(log)]))
            kernel = Kernel(self._check(cu.cuModuleGetFunction(module, SYMBOL.encode())))
            self._release_with(kernel, cu.cuModuleUnload, module)
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._check(cu.cuFuncSetAttribute(kernel.function, limit, launch.scratch_bytes))
        except OarlockError as error:
            work, lines = launch.work, log.partition(b"\0")[0].decode(errors="replace").splitlines()
            headline = f"the kernel {work.name} ({work.algorithm}) cannot be loaded: {error.message}"
            hint = error.hint or f"update NVIDIA's driver, {_USE_THE_CPU}"
            raise type(error)("\n    ".join([headline, *lines]), hint, work.where) from None
        finally:
            self._check(cu.cuCtxPopCurrent())
        return kernel

    def launcher(self, call: Call, stream: Any = None) -> Callable[[], None]:
        """A function that launches `call` with the words that it holds at that time."""
        cu, config = self._cu, self._cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = call.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = call.threads, 1, 1
        config.sharedMemBytes, config.hStream = call.shared_bytes, self._stream if stream is None else stream

        def launch() -> None:
            self._check(cu.cuLaunchKernelEx(config, call.kernel.function, call.pointers.buffer_info()[0], 0))

        return launch

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        """A function that launches the calls, with their present words, as one CUDA graph."""
        cu = self._cu
        self._check(
            cu.cuStreamBeginCapture(self._recorder, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        )
        try:
            for call in calls:
                self.launcher(call, self._recorder)()
        finally:
            graph = self._check(cu.cuStreamEndCapture(self._recorder))
        try:
            executable = self._check(cu.cuGraphInstantiate(graph, 0))
        finally:
            self._check(cu.cuGraphDestroy(graph))
        replay = partial(self._replay, executable, calls)
        self._release_with(replay, cu.cuGraphExecDestroy, executable)
        return replay

    def _replay(self, executable: Any, kept_alive: Sequence[Call]) -> None:
        self._check(self._cu.cuGraphLaunch(executable, self._stream))

    def synchronize(self) -> None:
        self._check(self._cu.cuStreamSynchronize(self._stream))


@cache
def shared_driver(ordinal: int) -> Driver:
    return Driver(ordinal)
