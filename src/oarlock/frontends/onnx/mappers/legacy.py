"""Ops whose early versions meant something else, in terms of their later ones."""

from functools import partial
from typing import Any

from onnx import TensorProto

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.onnx.mappers import elementwise, layers, windows
from oarlock.frontends.onnx.registry import maps, registry
from oarlock.frontends.onnx.tensors import dtype_of
from oarlock.ir import Value, require
from oarlock.ir.sizes import LARGEST_SIZE


def _binary(name: str, A: Value, B: Value, *, broadcast: bool = False, axis: int | None = None) -> Value:
    """Before opset 7, B's axes could stand for A's from `axis` on."""
    if broadcast and axis is not None and B.type.count != 1:
        after = A.rank - ops.normalize_axis(axis, A.rank) - B.rank
        require(after >= 0, f"axis={axis} does not place {B.type} within {A.type}")
        B = ops.reshape(B, B.shape + (1,) * after)
    y: Value = registry.find(name, 7).function(A, B)
    return y


for _name in "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater":
    maps(_name)(partial(_binary, _name))


@maps("PRelu")
def prelu(X: Value, slope: Value) -> Value:
    """Before opset 7, a list of slopes has one for each channel."""
    return ops.leaky_relu(X, ops.along(slope, 1, X.rank) if slope.rank == 1 < X.rank else slope)


@maps("Concat")
def concat(*inputs: Value, axis: int = 1) -> Value:
    return ops.concat(inputs, axis)


@maps("Cast")
def cast(input: Value, *, to: str) -> Value:
    return elementwise.cast(input, to=dtype_of(TensorProto.DataType.Value(to)))


def _require_test_mode(is_test: bool) -> None:
    if not is_test:
        raise Unsupported("is_test=0 asks for training", hint="export the model in eval mode")


@maps("BatchNormalization", ignores={"momentum", "spatial"})
def batch_normalization(*operands: Any, is_test: bool = False, epsilon: float = 1e-5) -> Value:
    _require_test_mode(is_test)
    return layers.batch_normalization(*operands, epsilon=epsilon)[0]


@maps("Dropout", since=7, ignores={"ratio"})
def dropout_7(data: Value) -> tuple[Value, Value]:
    """Before opset 10, the mask has the data's dtype."""
    return data, ops.full_like(data, 1)


@maps("Dropout", ignores={"ratio"})
def dropout(data: Value, *, is_test: bool = False) -> tuple[Value, Value]:
    _require_test_mode(is_test)
    return dropout_7(data)


@maps("AveragePool")
def average_pool(
    X: Value, *, ceil_mode: bool = False, count_include_pad: bool = False, **others: Any
) -> Value:
    """Before opset 19, ONNX Runtime also counts the overhang of a window that is too large for its input."""
    if ceil_mode or not count_include_pad:
        return windows.average_pool(X, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **others)
    window = windows.Window(**others)
    everything = [(LARGEST_SIZE, LARGEST_SIZE)] * len(window.extents)
    return window.pooled(ops.pool, X, ceil_mode, average=True, counted_pads=everything)


@maps("GroupNormalization", since=18)
def group_normalization(
    X: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """Before opset 21, there is a scale and a bias for each group."""
    groups = ops.iota(X.shape[1]) // (X.shape[1] // num_groups)
    for x in scale, bias:
        require(x.shape == (num_groups,), f"{x.type} must have an element for each of {num_groups} groups")
    return ops.group_norm(X, ops.take(scale, groups), ops.take(bias, groups), num_groups, epsilon)
