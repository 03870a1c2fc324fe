"""A GPU as a device: a model's kernels, its resident weights and its arena."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from oarlock.backends.cuda.gpu import VECTOR_BYTES
from oarlock.backends.cuda.kernel import GridLaunch
from oarlock.driver.cuda import nvidia
from oarlock.driver.cuda.arrays import DeviceArray
from oarlock.ir import Array
from oarlock.machine.parallel import in_parallel
from oarlock.program import Buffer, Launch

_BYTE = np.dtype(np.uint8)


class Cuda:
    """Tensors are DeviceArrays."""

    def __init__(self, ordinal: int) -> None:
        self.driver = nvidia.shared_driver(ordinal)
        self.kernels: dict[tuple[str, Any], nvidia.Kernel] = {}
        self.residents: dict[Buffer, DeviceArray] = {}
        self._arena = self.upload(np.zeros(1, _BYTE))

    def keep(self, launches: Iterable[Launch]) -> None:
        """Adds their constants to `residents`."""
        for buffer in (buffer for launch in launches for buffer in launch.buffers):
            if buffer.data is not None and buffer not in self.residents:
                self.residents[buffer] = self.upload(buffer.data)

    def load(self, launches: Iterable[GridLaunch]) -> None:
        """Adds their kernels to `kernels`, compiled on several cores."""
        needed = {(launch.code, launch.scratch_bytes): launch for launch in launches}
        missing = [key for key in needed if key not in self.kernels]
        self.kernels.update(zip(missing, in_parallel(self.driver.load, [needed[key] for key in missing])))

    def arena(self, size_bytes: int) -> int:
        """The arena's address, once it holds this much. It grows in steps, because plans must follow it."""
        if size_bytes > self._arena.nbytes:
            self._arena = DeviceArray(self.driver, (max(size_bytes, self._arena.nbytes * 3 // 2),), _BYTE)
        return self._arena.address

    def upload(self, array: Array) -> DeviceArray:
        with self.driver:
            tensor = DeviceArray(self.driver, array.shape, array.dtype)
            self.driver.write(tensor.address, np.asarray(array, order="C"))
        return tensor

    def borrow(self, array: Array | DeviceArray) -> DeviceArray:
        if not isinstance(array, DeviceArray):
            return self.upload(array)
        if array.address % VECTOR_BYTES == 0:
            return array
        with self.driver:
            aligned = DeviceArray(self.driver, array.shape, array.dtype)
            self.driver.copy(aligned.address, array.address, array.nbytes)
        return aligned

    def download(self, tensor: DeviceArray) -> Array:
        return np.asarray(tensor)

    def deliver(self, outputs: list[Any], inputs: Sequence[Any]) -> list[Any]:
        """Outputs stay on the GPU if any input came from there."""
        return outputs if DeviceArray in map(type, inputs) else [*map(self.download, outputs)]
