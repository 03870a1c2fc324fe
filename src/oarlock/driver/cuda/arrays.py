"""Arrays in a GPU's memory, and their exchange with other libraries through DLPack."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from oarlock.driver.cuda import nvidia
from oarlock.errors import InputError
from oarlock.ir import BF16, Array, DType, row_major_strides
from oarlock.runtime.dlpack import BFLOAT, TYPE_CODES, DLTensor, type_code
from oarlock.runtime.ports import Port

_ON_GPU = 2  # DLPack's kDLCUDA
_DEFAULT_STREAM = 1  # as the Python array API numbers it


class DeviceArray:
    """A row-major array on the GPU. `torch.from_dlpack` and its like share it, and `np.asarray` copies it."""

    def __init__(
        self,
        driver: nvidia.Driver,
        shape: tuple[int, ...],
        dtype: DType,
        address: int | None = None,
        owner: Any = None,
    ) -> None:
        """New memory, inside `with driver`; or that at `address`, which `owner` keeps alive."""
        self._driver, self.shape, self.dtype, self._owner = driver, shape, dtype, owner
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.address = driver.allocate(self, self.nbytes) if address is None else address

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype.name}{list(self.shape)} on GPU {self._driver.ordinal}>"

    def reshaped(self, shape: tuple[int, ...]) -> DeviceArray:
        return DeviceArray(self._driver, shape, self.dtype, self.address, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU reaches NumPy only as a copy")
        array = np.empty(self.shape, self.dtype)
        with self._driver:
            self._driver.read(array, self.address)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return _ON_GPU, self._driver.ordinal

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """A run has finished by the time it returns, so no stream need wait.

        NumPy writes the capsule, and keeps this array alive until its consumer is done. It never reads it.
        """
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("an output on the GPU can only be shared as it is")
        capsule = np.asarray(_Unreadable(self)).__dlpack__()
        tensor = DLTensor.inside(capsule)
        tensor.device_type, tensor.device = self.__dlpack_device__()
        tensor.type_code = type_code(self.dtype)
        return capsule


class _Unreadable:
    """Passes a GPU's address off to NumPy as that of unsigned integers."""

    def __init__(self, array: DeviceArray) -> None:
        self.array = array
        kind, data = f"u{array.dtype.itemsize}", (array.address, False)
        self.__array_interface__ = {"shape": array.shape, "typestr": kind, "data": data, "version": 3}


def accept(port: Port, given: Any, ordinal: int) -> Any:
    """A DLPack object on this GPU as a DeviceArray over its memory; anything else as a NumPy array."""
    device = given.__dlpack_device__() if hasattr(given, "__dlpack_device__") else (None, None)
    if device[0] != _ON_GPU:
        return port.accept(given)
    if device[1] != ordinal:
        message = f"input {port.name!r} is on GPU {device[1]}, but the model is on GPU {ordinal}"
        raise InputError(message, hint=f'move it, or load the model with target="cuda:{device[1]}"')
    driver = nvidia.shared_driver(ordinal)
    try:
        with driver:  # PyTorch shares only the tensors of the thread's current GPU
            capsule = given.__dlpack__(stream=_DEFAULT_STREAM)  # left unconsumed, it frees the tensor itself
    except (BufferError, RuntimeError) as error:
        raise InputError(f"input {port.name!r} cannot be shared through DLPack: {error}") from error
    tensor, dtype = DLTensor.inside(capsule), port.dtype
    codes = (BFLOAT, TYPE_CODES["u"]) if dtype == BF16 else (type_code(dtype),)
    if tensor.type_code not in codes or (tensor.bits, tensor.lanes) != (8 * dtype.itemsize, 1):
        raise InputError(f"input {port.name!r} must be {dtype.name}, not {getattr(given, 'dtype', 'this')}")
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    if tensor.strides and 0 not in shape:
        steps = zip(shape, tensor.strides[: tensor.rank], row_major_strides(shape), strict=True)
        if any(stride != wanted for length, stride, wanted in steps if length > 1):
            raise InputError(
                f"input {port.name!r} is on the GPU but not row-major", hint="make it contiguous first"
            )
    return DeviceArray(driver, shape, dtype, tensor.data + tensor.offset_bytes, capsule)
