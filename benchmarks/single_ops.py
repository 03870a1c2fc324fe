"""Models of one op, as ONNX files that every engine can read."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


def _weights(*shape: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, dtype=np.float32)


def conv(channels_in, channels):
    node = helper.make_node("Conv", ["x", "w"], ["y"], kernel_shape=[3, 3], pads=[1] * 4)
    return [node], {"w": _weights(channels, channels_in, 3, 3)}


def conv_transpose(channels_in, channels, *, stride=1, groups=1, add=False):
    attributes = dict(kernel_shape=[3, 3], strides=[stride] * 2, group=groups)
    constants = {"w": _weights(channels_in, channels // groups, 3, 3)}
    nodes = [helper.make_node("ConvTranspose", ["x", "w"], ["t" if add else "y"], **attributes)]
    if add:
        nodes.append(helper.make_node("Add", ["t", "b"], ["y"]))
        constants["b"] = _weights(1, channels, 1, 1)
    return nodes, constants


def to_channels_last():
    return [helper.make_node("Transpose", ["x"], ["y"], perm=[0, 2, 3, 1])], {}


def broadcast(*shape):
    return [helper.make_node("Expand", ["x", "shape"], ["y"])], {"shape": np.array(shape, np.int64)}


def matmul(depth, columns):
    return [helper.make_node("MatMul", ["x", "w"], ["y"])], {"w": _weights(depth, columns)}


def save(nodes, constants, shape: tuple[int, ...], path: Path) -> Path:
    """Write the model that takes `x` of `shape` through `nodes` to `y`."""
    graph = helper.make_graph(
        nodes,
        path.stem,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(onnx.shape_inference.infer_shapes(model, data_prop=True), path)
    return path
