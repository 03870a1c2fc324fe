"""A GPU on the host: the same kernel writers and the same runtime, with a stand-in for the driver.

Each thread of a block is a coroutine that runs as far as the next barrier before the next one starts,
so a missing barrier gives a wrong result. Fresh memory holds NaNs, and ends at a page that faults.
"""

import ctypes
import mmap
import re
import threading
import weakref
from dataclasses import asdict, dataclass
from functools import cache

import numpy as np

from oarlock import lang
from oarlock.backends import llvm
from oarlock.backends.cpu.isa import host_isas
from oarlock.backends.cuda.gpu import SHARED, VECTOR_BYTES, Gpu
from oarlock.lang import i32, i64, loop, when
from oarlock.linker import Library
from oarlock.program import SYMBOL

MOST_THREADS, MOST_SHARED_BYTES = 1024, 99 << 10
STACK_BYTES, CONTEXT_BYTES = 64 << 10, 8 << 10
WAITING, DONE = range(2)
THREAD, BLOCK, MISALIGNED, SHARED_AT, KERNEL_AT, WORDS_AT = range(6)
STARTED, FINISHED, COMMITTED = range(3)  # the counters at the head of a thread's queue of copies
MOST_COPIES = 256

REGISTERS, STATES = np.zeros(6, np.int64), np.zeros(MOST_THREADS, np.int64)
CONTEXTS = np.zeros((MOST_THREADS + 1) * CONTEXT_BYTES // 8, np.int64)  # the last is the scheduler's
QUEUES = np.zeros((MOST_THREADS, 3 + 5 * MOST_COPIES), np.int64)
STACKS = np.zeros(MOST_THREADS * STACK_BYTES, np.uint8)


def at(array):
    return lang.pointer_at(array.ctypes.data, array.dtype)


def context(thread):
    return at(CONTEXTS) + thread * (CONTEXT_BYTES // 8)


def queue_of(thread):
    return at(QUEUES) + thread * QUEUES.shape[1]


def entry_of(queue, number):
    """A copy's group, its destination, its size, and two words of contents."""
    return queue + 3 + number % MOST_COPIES * 5


def await_copies(pending):
    queue = queue_of(at(REGISTERS)[THREAD])
    with lang.forever():
        entry = entry_of(queue, queue[FINISHED])
        lang.break_if((queue[FINISHED] == queue[STARTED]) | (entry[0] >= queue[COMMITTED] - pending))
        lang.call("memcpy", i64, entry[1], entry + 3, entry[2])
        queue[FINISHED] += 1


def with_alignment_checks(text):
    """A GPU faults where an access is not aligned as it says. The host mostly does not."""
    access = r"^(?=.*\b(?:load|store) .*, (ptr addrspace\(\d\) %\w+), align (\d+)$)"
    text = re.sub(access, r"call void @check_alignment(\1, i64 \2)\n", text, flags=re.MULTILINE)
    return text + "declare void @check_alignment(i64, i64)" * ("declare void @check_alignment" not in text)


@dataclass(frozen=True, kw_only=True)
class SimulatedGpu(Gpu):
    def kernel_header(self, threads):
        return {}

    def thread(self):
        return lang.cast(at(REGISTERS)[THREAD], i32)

    def block(self):
        return lang.cast(at(REGISTERS)[BLOCK], i32)

    def shared_memory(self):
        with lang.at_entry():
            return lang.pointer_at(at(REGISTERS)[SHARED_AT], lang.u8, SHARED)

    def barrier(self):
        thread = at(REGISTERS)[THREAD]
        at(STATES)[thread] = WAITING
        lang.call("swapcontext", i32, context(thread), context(MOST_THREADS))

    def copy_async(self, destination, source, size_bytes, valid):
        """The destination is spoilt at once, and gets its contents only when the copy is awaited."""
        words = source.view(i32).load(0, size_bytes // 4, mask=valid)
        lang.call("check_alignment", None, source.address() * valid, size_bytes)
        destination.view(i32).store(0, words.like(-1), aligned=True)
        queue = queue_of(self.thread())
        entry = entry_of(queue, queue[STARTED])
        entry[0], entry[1], entry[2] = queue[COMMITTED], destination.address(), size_bytes
        (entry + 3).view(i32).store(0, words)
        queue[STARTED] += 1

    def commit_copies(self):
        queue_of(self.thread())[COMMITTED] += 1

    def await_copies(self, pending):
        lang.call("await_copies", None, pending)


HELPERS = ["await_copies", "check_alignment"]


def run_block(entry, threads):
    with loop(threads) as thread:
        own = context(thread)
        lang.call("getcontext", i32, own)
        own[1] = context(MOST_THREADS).address()  # glibc's uc_link, ss_sp and ss_size
        own[2], own[4] = (at(STACKS) + thread * STACK_BYTES).address(), STACK_BYTES
        lang.call("makecontext", None, own, entry, "i32 0")
        at(STATES)[thread] = WAITING
    with lang.while_loop(lambda: at(STATES)[0] != DONE):
        with loop(threads) as thread, when(at(STATES)[thread] != DONE):
            at(REGISTERS)[THREAD], at(STATES)[thread] = thread, DONE
            lang.call("swapcontext", i32, context(MOST_THREADS), context(thread))


def compiled(module, names, imports=None):
    return Library(llvm.compile_object(module.text(), module.target), names, imports)


@cache
def machinery():
    module = lang.Module(host_isas()[0])
    with module.function("await_copies", [i64]) as (pending,):
        await_copies(pending)
    with module.function("check_alignment", [i64, i64]) as (address, alignment):
        at(REGISTERS)[MISALIGNED] |= address & (alignment - 1)
    with module.function("run_grid", [i64] * 5) as (entry, blocks, threads, shared_bytes, cooperates):
        with loop(blocks) as block:
            at(REGISTERS)[BLOCK] = block
            lang.call("memset", i64, at(REGISTERS)[SHARED_AT], "i32 255", shared_bytes)
            with loop(threads) as thread:  # a copy that was never awaited ends with its block
                queue_of(thread)[FINISHED] = queue_of(thread)[STARTED]
            with when(cooperates != 0):
                run_block(entry, threads)
            with lang.otherwise(), loop(threads) as thread:
                at(REGISTERS)[THREAD] = thread
                lang.call(entry, None)
    return compiled(module, [*HELPERS, "run_grid"])


@cache
def thread_entry(count):
    """A function without parameters that calls the kernel on its `count` arguments."""
    module = lang.Module(host_isas()[0])
    with module.function("entry", []):
        words = lang.pointer_at(at(REGISTERS)[WORDS_AT], i64)
        lang.call(at(REGISTERS)[KERNEL_AT], None, *[words[n] for n in range(count)])
    return compiled(module, ["entry"])


def guarded(size_bytes):
    """A mapping, and the address in it of aligned bytes that end as close to a faulting page as they can."""
    size_bytes = -(-size_bytes // VECTOR_BYTES) * VECTOR_BYTES
    usable = -(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
    memory[:usable] = 255
    end = memory.ctypes.data + usable
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
    return memory, end - size_bytes


def simulated(gpu):
    """That GPU, with kernels that the host can run."""
    host = {name: getattr(host_isas()[0], name) for name in ("arch", "triple", "cpu", "features", "has_f16c")}
    return SimulatedGpu(**asdict(gpu) | host)


class SimulatedDriver:
    """It has as many processors as an H100."""

    def __init__(self):
        self.ordinal, self.gpu = 0, simulated(Gpu.of(90, 132))
        self.graphs = 0
        machinery()  # before threads race to build it
        self._lock, self._memory = threading.RLock(), weakref.WeakKeyDictionary()

    def __enter__(self):
        self._lock.acquire()

    def __exit__(self, *error):
        self._lock.release()

    def allocate(self, owner, size_bytes):
        self._memory[owner], address = guarded(size_bytes)
        return address

    def write(self, address, source):
        self.copy(address, source.ctypes.data, source.nbytes)

    def read(self, destination, address):
        self.copy(destination.ctypes.data, address, destination.nbytes)

    def copy(self, destination, source, size_bytes):
        ctypes.memmove(destination, source, size_bytes)

    def load(self, launch):
        assert launch.scratch_bytes <= MOST_SHARED_BYTES
        return self.compile(launch.code)

    def compile(self, text):
        imports = {name: machinery()[name] for name in HELPERS}
        code = llvm.compile_object(with_alignment_checks(text), self.gpu)
        return Library(code, [SYMBOL], imports), "swapcontext" in text

    def launcher(self, call):
        def launch():
            (library, cooperates), (_memory, shared) = call.kernel, guarded(call.shared_bytes)
            assert call.blocks > 0 and call.threads <= MOST_THREADS
            REGISTERS[MISALIGNED:] = 0, shared, library[SYMBOL], call.words.buffer_info()[0]
            run_grid = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(machinery()["run_grid"])
            run_grid(
                thread_entry(len(call.words))["entry"],
                call.blocks,
                call.threads,
                call.shared_bytes,
                cooperates,
            )
            assert not REGISTERS[MISALIGNED], "a misaligned access"

        return launch

    def record(self, calls):
        self.graphs += 1
        launches = [self.launcher(call) for call in calls]
        return lambda: [launch() for launch in launches]

    def synchronize(self):
        pass
