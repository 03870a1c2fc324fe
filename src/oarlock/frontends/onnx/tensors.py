"""ONNX's element types and stored tensors."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from oarlock.errors import ModelFileError, Unsupported
from oarlock.ir import Array, DType, as_dtype

_MOST_SPARSE_ELEMENTS = 1 << 28


def dtype_of(code: int) -> DType:
    try:
        return as_dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelFileError(f"{code} is not an element type of ONNX") from None
    except Unsupported as error:
        raise Unsupported(
            f"tensors of {TensorProto.DataType.Name(code)} are not supported", error.hint
        ) from None


def array_of(tensor: TensorProto | onnx.SparseTensorProto, model: Path | None) -> Array:
    """The tensor's contents. `model` is the file that it comes from."""
    if isinstance(tensor, onnx.SparseTensorProto):
        return _densified(tensor, model)
    dtype_of(tensor.data_type)
    try:
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        resolved = TensorProto()
        resolved.CopyFrom(tensor)
        (location,) = (entry for entry in resolved.external_data if entry.key == "location")
        file = _external_file(location.value, model)
        location.value = file.name
        return numpy_helper.to_array(resolved, str(file.parent))
    except (ValueError, OSError, onnx.checker.ValidationError) as error:
        raise ModelFileError(f"the tensor {tensor.name!r} cannot be read: {error}") from None


def _external_file(location: str, model: Path | None) -> Path:
    """Links may lead to where the model's own file really is, as they do in Hugging Face's cache."""
    if model is None:
        raise ModelFileError(f"the external data {location!r} can only be found from the model's file")
    file = (model.parent / location).resolve()
    is_inside = file.is_relative_to(model.parent.resolve()) or file.parent == model.resolve().parent
    if not is_inside or Path(location).anchor or ".." in Path(location).parts:
        raise ModelFileError(f"the external data {location!r} lies outside the model's folder")
    if not file.is_file():
        raise ModelFileError(f"the external data {location!r} is missing", hint="copy it beside the model")
    return file


def _densified(tensor: onnx.SparseTensorProto, model: Path | None) -> Array:
    if math.prod(tensor.dims) > _MOST_SPARSE_ELEMENTS:
        raise Unsupported(f"a sparse tensor of shape {list(tensor.dims)} is too large to fill in")
    values, indices = array_of(tensor.values, model), array_of(tensor.indices, model)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    np.put(
        dense, indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values
    )
    return dense
