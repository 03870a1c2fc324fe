"""An NVIDIA GPU as kernels see it: a grid of blocks of threads, and the instructions that join threads."""

from __future__ import annotations

from dataclasses import dataclass

from oarlock import lang
from oarlock.lang import Ptr, Val, i32
from oarlock.lang.emitter import Name, current

WARP = 32
VECTOR_BYTES = 16  # the widest load or store of a thread
GLOBAL, SHARED = 1, 3  # LLVM's address spaces
OLDEST = 80  # the compute capability that brought asynchronous copies and bfloat16


@dataclass(frozen=True, kw_only=True)
class Gpu(lang.Target):
    """The methods write instructions into the current kernel."""

    processors: int  # streaming multiprocessors

    @classmethod
    def of(cls, capability: int, processors: int) -> Gpu:
        """The driver compiles sm_90's PTX for every later GPU too."""
        return cls(
            arch="ptx",
            triple="nvptx64-nvidia-cuda",
            cpu="sm_90" if capability >= 90 else "sm_80",
            features="+ptx78",
            has_fma=True,
            has_f16c=True,
            processors=processors,
        )

    def kernel_header(self, threads: int) -> dict[str, str]:
        """How a function is marked as a kernel for blocks of `threads`.

        Left to itself, ptxas may spill to fit more threads on a processor. 512 leave each 128 registers,
        which the largest tile fits on sm_90 but not quite on sm_80.
        """
        blocks = min(max((512 if self.cpu == "sm_90" else 256) // threads, 1), 16)
        return {
            "convention": "ptx_kernel",
            "attributes": f'"nvvm.reqntid"="{threads}" "nvvm.minctasm"="{blocks}"',
        }

    def thread(self) -> Val:
        """This thread's index in its block."""
        return lang.intrinsic("llvm.nvvm.read.ptx.sreg.tid.x", i32)

    def block(self) -> Val:
        """This block's index in the grid."""
        return lang.intrinsic("llvm.nvvm.read.ptx.sreg.ctaid.x", i32)

    def shared_memory(self) -> Ptr:
        """The bytes that the launch reserves for each block."""
        current().declarations["@shared"] = (
            f"@shared = external addrspace({SHARED}) global [0 x i8], align 16"
        )
        return Ptr(Name("@shared", 0), lang.u8, SHARED)

    def barrier(self) -> None:
        """Waits for the whole block, and makes its writes visible."""
        lang.call("llvm.nvvm.barrier.cta.sync.aligned.all", None, "i32 0")

    def copy_async(self, destination: Ptr, source: Ptr, size_bytes: int, valid: Val) -> None:
        """Starts to copy 4, 8 or 16 aligned bytes into shared memory; or zeros, reading nothing."""
        name = f"llvm.nvvm.cp.async.ca.shared.global.{size_bytes}.s"
        lang.call(name, None, destination, source, lang.where(valid, lang.const(size_bytes, i32), 0))

    def commit_copies(self) -> None:
        """Closes a group of this thread's copies."""
        lang.call("llvm.nvvm.cp.async.commit.group", None)

    def await_copies(self, pending: int) -> None:
        """Waits for all of this thread's groups but the latest `pending`."""
        lang.call("llvm.nvvm.cp.async.wait.group", None, f"i32 {pending}")
