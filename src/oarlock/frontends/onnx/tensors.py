"""ONNX's element types and stored tensors."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from oarlock import ops
from oarlock.errors import ModelFileError, Unsupported
from oarlock.frontends import tensor_data
from oarlock.frontends.external import as_name
from oarlock.frontends.files import external_file
from oarlock.frontends.in_memory import File, size_of
from oarlock.frontends.skeleton import LEFT_IN_FILE
from oarlock.ir import Array, Constant, DType, Value, as_dtype

_MOST_SPARSE_ELEMENTS = 1 << 28

#: The types of four bits, and those in which we hold them.
WIDENED: dict[int, DType] = {TensorProto.INT4: np.dtype("int8"), TensorProto.UINT4: np.dtype("uint8")}


class FourBits(Constant, eq=False):
    """A constant whose type in the file has four bits. It is held in bytes until a kernel packs it."""


def as_constant(array: Array) -> Value:
    widened = WIDENED.get(helper.np_dtype_to_tensor_dtype(array.dtype))
    return ops.constant(array) if widened is None else FourBits(array.astype(widened))()


def dtype_of(code: int) -> DType:
    try:
        return as_dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelFileError(f"{code} is not an element type of ONNX") from None
    except Unsupported as error:
        raise Unsupported(
            f"tensors of {TensorProto.DataType.Name(code)} are not supported", error.hint
        ) from None


def array_of(tensor: TensorProto | onnx.SparseTensorProto, model: File | None) -> Array:
    """The tensor's contents. `model` is the file that it comes from."""
    if isinstance(tensor, onnx.SparseTensorProto):
        return _densified(tensor, model)
    if tensor.data_type in WIDENED:
        return _unpacked(tensor, model)
    dtype = dtype_of(tensor.data_type)
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            return _external(tensor, dtype, model)
        places = [entry.value for entry in tensor.external_data if entry.key == LEFT_IN_FILE]
        if places and model and not tensor.raw_data:
            offset, length = map(int, places[-1].split(","))
            return tensor_data.read(model, offset, length).view(dtype).reshape(tensor.dims)
        return numpy_helper.to_array(tensor)
    except EOFError:
        raise ModelFileError(f"the tensor {tensor.name!r} cannot be read: its file is cut off") from None
    except (ValueError, OSError) as error:
        raise ModelFileError(f"the tensor {tensor.name!r} cannot be read: {error}") from None


def _unpacked(tensor: TensorProto, model: File | None) -> Array:
    """Two elements share a byte, the first in its low bits."""
    pairs, count = TensorProto(), math.prod(tensor.dims)
    pairs.CopyFrom(tensor)
    pairs.data_type, pairs.dims[:] = TensorProto.UINT8, [-(-count // 2)]
    packed = array_of(pairs, model)
    nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(-1)[:count]
    return nibbles.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)


def _external(tensor: TensorProto, dtype: DType, model: File | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = as_name(entries.get("location", ""))
    if model is None:
        raise ModelFileError(f"the external data {location!r} can only be found from the model's file")
    file, count = external_file(location, model), math.prod(tensor.dims)
    offset, length = (int(entries.get(key) or 0) for key in ("offset", "length"))
    size_bytes = count * dtype.itemsize
    if min(offset, *tensor.dims, 0) < 0 or length not in (0, size_bytes):
        raise ValueError(f"{length} bytes at offset {offset} are no {dtype}{list(tensor.dims)}")
    if offset + size_bytes > size_of(file):
        raise ModelFileError(
            f"the tensor {tensor.name!r} cannot be read: {file} is cut off before byte {offset + size_bytes}",
            hint="download it again; the model and its data must come from the same export",
        )
    return tensor_data.read(file, offset, size_bytes).view(dtype).reshape(tensor.dims)


def _densified(tensor: onnx.SparseTensorProto, model: File | None) -> Array:
    if math.prod(tensor.dims) > _MOST_SPARSE_ELEMENTS:
        raise Unsupported(f"a sparse tensor of shape {list(tensor.dims)} is too large to fill in")
    values, indices = array_of(tensor.values, model), array_of(tensor.indices, model)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    np.put(
        dense, indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values
    )
    return dense
