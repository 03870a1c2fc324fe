"""The least arithmetic of a model's convolutions and matrix products, counted from its ONNX file."""

from math import prod
from pathlib import Path

import onnx

from benchmarks.engines import Feeds


def _shapes(model: onnx.ModelProto, feeds: Feeds) -> dict[str, tuple[int, ...]]:
    """The shapes of the dense ops' operands and results, seen by running the model with them as outputs."""
    import onnxruntime

    shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    shapes |= {name: array.shape for name, array in feeds.items()}
    dense = [node for node in model.graph.node if node.op_type in MULTIPLY_ADDS]
    names = sorted({name for node in dense for name in (*node.input[:2], *node.output)} - set(shapes))
    model.graph.node.extend(onnx.helper.make_node("Shape", [name], [f"{name}/shape"]) for name in names)
    model.graph.output.extend(onnx.ValueInfoProto(name=f"{name}/shape") for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    seen = session.run([f"{name}/shape" for name in names], feeds) if names else []
    return shapes | {name: tuple(shape.tolist()) for name, shape in zip(names, seen)}


def _convolution(x, w, y) -> float:
    """A dense 3x3 layer that keeps its size counts a quarter, which is what Winograd's F(4x4, 3x3) leaves."""
    winograd = w[2:] == (3, 3) and x[2:] == y[2:] and w[1] == x[1]
    return prod(y) * prod(w[1:]) / (4 if winograd else 1)


MULTIPLY_ADDS = {
    "Conv": _convolution,
    "ConvTranspose": lambda x, w, y: prod(x) * prod(w[1:]),
    "MatMul": lambda a, b, y: prod(y) * a[-1],
    "Gemm": lambda a, b, y: prod(a) * y[-1],
}


def least_gflop(path: Path, feeds: Feeds) -> float:
    model = onnx.load(path)
    shapes = _shapes(model, feeds)
    return 2e-9 * sum(
        MULTIPLY_ADDS[node.op_type](*(shapes[name] for name in (*node.input[:2], *node.output)))
        for node in model.graph.node
        if node.op_type in MULTIPLY_ADDS
    )
