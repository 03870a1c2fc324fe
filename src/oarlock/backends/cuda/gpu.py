"""An NVIDIA GPU as kernels see it: a grid of blocks of threads, and the instructions that join threads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from oarlock import lang
from oarlock.ir import DType
from oarlock.lang import Ptr, Val, f32, i32
from oarlock.lang.calls import call_for_fields
from oarlock.lang.emitter import Name, current

WARP = 32
VECTOR_BYTES = 16  # the widest load or store of a thread
GLOBAL, SHARED = 1, 3  # LLVM's address spaces
OLDEST = 80  # the compute capability that brought asynchronous copies and bfloat16


@dataclass(frozen=True, kw_only=True)
class Gpu(lang.Target):
    """The methods write instructions into the current kernel."""

    overlaps_launches: bool  # a kernel may start up before the last has ended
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
            overlaps_launches=capability >= 90,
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

    def await_earlier_kernels(self) -> None:
        """Waits for the results of the last kernel, and lets the next one start up while this one runs."""
        if self.overlaps_launches:
            lang.call("llvm.nvvm.griddepcontrol.wait", None)
            lang.call("llvm.nvvm.griddepcontrol.launch.dependents", None)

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

    def load_matrices(self, row: Ptr, transposed: bool) -> list[Val]:
        """Four 8x8 matrices of 16-bit elements, where lane 8q + r names row r of matrix q.

        Lane 4r + c gets elements 2c and 2c + 1 of each matrix's row r (or column r), as one int32.
        """
        name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.b16.p{SHARED}"
        return call_for_fields(name, [i32] * 4, row)

    def mma(self, dtype: DType, a: Sequence[Val], b: Sequence[Val], c: Sequence[Val]) -> list[Val]:
        """c[16, 8] + a[16, 16] @ b[16, 8] on the tensor cores, summed in float32.

        `a` is four 8x8 matrices as `load_matrices` gives them, down and then across; `b` is two, transposed.
        Lane 4r + c holds columns 2c and 2c + 1 of rows r and r + 8 of the sums.
        """
        if dtype == lang.bf16:
            return call_for_fields("llvm.nvvm.mma.m16n8k16.row.col.bf16", [f32] * 4, *a, *b, *c)
        pairs = [f"<2 x half> {current().pure(f'bitcast {x.typed} to <2 x half>').text}" for x in (*a, *b)]
        return call_for_fields("llvm.nvvm.mma.m16n8k16.row.col.f32.f32", [f32] * 4, *pairs, *c)
