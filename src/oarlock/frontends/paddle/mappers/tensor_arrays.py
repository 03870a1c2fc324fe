"""The ops on tensor arrays, which is what Python lists become in a traced model."""

from oarlock import ops
from oarlock.frontends import ranks
from oarlock.frontends.lists import TensorList
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import I32, Size, Value


@maps("", "create_array()")
def create() -> TensorList:
    return TensorList()


@maps("lod_array_length", "array_length(X)")
def length(X: TensorList) -> Value:
    return ops.size_tensor([X.length])


@maps("read_from_array", "array_read slice_array_dense(X, I)", I="starts")
def read(X: TensorList, I: Size) -> Value | ranks.Cases:
    return X.read(I)


@maps("write_to_array", "array_write_(Array, X, I)")
def write(X: Value, I: Size, Array: TensorList | None = None) -> TensorList:
    return (Array or TensorList()).written(I, X)


@maps("", "slice_array(X, starts, ends)")
def sliced(X: TensorList, starts: Size, ends: Size) -> TensorList:
    return X.sliced(starts, ends)


@maps("tensor_array_to_tensor", "array_to_tensor(X)", out="Out OutIndex")
def join(X: TensorList, *, axis: int = 0, use_stack: bool = False) -> tuple[Value, Value]:
    return X.joined(axis, use_stack), ops.cast(X.extents(0 if use_stack else axis), I32)
