"""`OrtValue`, which here is a NumPy array, and ONNX's numbers and names for element types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from oarlock.ir import BF16, Array, DType, as_dtype
from oarlock.onnxruntime import errors
from oarlock.runtime.dlpack import from_dlpack

_NAMES = {
    1: "float",
    10: "float16",
    11: "double",
    16: "bfloat16",
    9: "bool",
    3: "int8",
    5: "int16",
    6: "int32",
    7: "int64",
    2: "uint8",
    4: "uint16",
    12: "uint32",
    13: "uint64",
}
_DTYPES = {code: as_dtype("float32" if name == "float" else name) for code, name in _NAMES.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
#: By the spelling of `NodeArg.type`.
TENSOR_TYPES = {f"tensor({_NAMES[code]})": dtype for code, dtype in _DTYPES.items()}


def dtype_of(element_type: Any) -> DType:
    """For ONNX's number, or for any of NumPy's spellings."""
    if not isinstance(element_type, int):
        return as_dtype(element_type)
    if element_type not in _DTYPES:
        raise errors.NotImplemented(f"tensors of ONNX's element type {element_type} are not supported")
    return _DTYPES[element_type]


def require_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        hint = "pass arrays in the host's memory, or use oarlock.load, which takes a GPU's through DLPack"
        raise errors.NotImplemented(f"a session cannot use memory on a {device_type!r} device", hint)


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """A row-major array over memory that the caller keeps alive."""
    dtype, shape = dtype_of(element_type), tuple(map(int, shape))
    if min(shape, default=0) < 0:
        raise errors.BadUse(f"a buffer cannot have the shape {list(shape)}")
    if not math.prod(shape):
        return np.empty(shape, dtype)
    if not address:
        raise errors.BadUse(f"the buffer of shape {list(shape)} has a null address")
    interface = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 3}
    array = np.asarray(SimpleNamespace(__array_interface__=interface))
    return array.view(BF16) if dtype == BF16 else array


class OrtValue:
    """A tensor, or for a sequence a list of them, or None for an optional that is empty."""

    def __init__(self, contents: Any) -> None:
        self._contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """It shares the array's memory, if that is row-major."""
        require_host(device_type)
        return cls(np.asarray(numpy_obj, as_dtype(np.asarray(numpy_obj).dtype), order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits as another type of their width, such as uint16 as bfloat16."""
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise errors.BadUse(f"an array of {data.dtype} cannot hold {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype_of(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._contents, np.ndarray):
            raise errors.BadUse("this OrtValue holds no tensor")
        return self._contents

    def update_inplace(self, data: Array | OrtValue) -> None:
        ours, given = self.numpy(), np.asarray(data)
        if (given.dtype, given.size) != (ours.dtype, ours.size):
            message = f"{given.dtype}{list(given.shape)} cannot fill {ours.dtype}{list(ours.shape)}"
            raise errors.BadUse(message)
        ours[...] = given.reshape(ours.shape)

    def data_ptr(self) -> int:
        return int(self.numpy().ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        return _CODES[self.numpy().dtype]

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._contents:
            return f"seq({OrtValue(self._contents[0]).data_type()})"
        return f"tensor({_NAMES[self.element_type()]})"

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self._contents, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._contents, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def unwrapped(value: Any) -> Any:
    return value._contents if isinstance(value, OrtValue) else value
