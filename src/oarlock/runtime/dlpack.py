"""Arrays over the memory of DLPack objects, bfloat16 ones included, which NumPy alone refuses."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from oarlock.ir import BF16, Array, DType

#: DLPack's codes, by NumPy's kind of dtype. NumPy has no kind for bfloat16.
TYPE_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
BFLOAT = 4

_pointer_in_capsule = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    """The struct in a DLPack capsule."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset_bytes", ctypes.c_uint64),
    )

    @classmethod
    def inside(cls, capsule: Any) -> DLTensor:
        return cls.from_address(_pointer_in_capsule(capsule, b"dltensor"))


def type_code(dtype: DType) -> int:
    return BFLOAT if dtype == BF16 else TYPE_CODES[dtype.kind]


def from_dlpack(tensor: Any) -> Array:
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):
        return np.from_dlpack(_Bits(tensor)).view(BF16)


class _Bits:
    """Exports a bfloat16 tensor as the uint16 one with the same bits."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__()
        exported = DLTensor.inside(capsule)
        if exported.type_code != BFLOAT:
            raise BufferError("it must be in the host's memory, and have a dtype that NumPy knows")
        exported.type_code = TYPE_CODES["u"]
        return capsule
