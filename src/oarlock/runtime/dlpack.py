"""Arrays over the memory of DLPack objects, bfloat16 ones included, which NumPy alone refuses."""

import ctypes
from typing import Any

import numpy as np

from oarlock.ir import BF16, Array

_TYPE_CODE_AT = 20  # in a DLTensor: after the data pointer, the device and the rank
_UINT, _BFLOAT = 1, 4

pointer_in_capsule = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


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
        code = ctypes.c_uint8.from_address(pointer_in_capsule(capsule, b"dltensor") + _TYPE_CODE_AT)
        if code.value != _BFLOAT:
            raise BufferError("it must be in the host's memory, and have a dtype that NumPy knows")
        code.value = _UINT
        return capsule
