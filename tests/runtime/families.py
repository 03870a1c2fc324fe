"""Families of ONNX models that can be made at any size, to see how the cost of loading grows."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

END = 2**63 - 1


class Writer:
    """Each attribute is an ONNX op. Operands that are not names become initializers."""

    def __init__(self, prefix="v"):
        self.prefix, self.nodes, self.inputs, self.weights, self.feeds = prefix, [], [], [], {}
        self.rng = np.random.default_rng(0)

    def input(self, *shape, length=7):
        name = f"x{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        self.feeds[name] = self.random(*(length if isinstance(size, str) else size for size in shape))
        return name

    def random(self, *shape):
        return self.rng.uniform(-0.3, 0.3, shape).astype("f")

    def name_of(self, operand):
        if isinstance(operand, str):
            return operand
        self.weights.append(
            numpy_helper.from_array(np.asarray(operand), f"{self.prefix}w{len(self.weights)}")
        )
        return self.weights[-1].name

    def __getattr__(self, op):
        def apply(*operands, **attributes):
            name = f"{self.prefix}_{len(self.nodes)}"
            self.nodes.append(helper.make_node(op, [*map(self.name_of, operands)], [name], **attributes))
            return name

        return apply

    def graph(self, *outputs):
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        return helper.make_graph(self.nodes, self.prefix, self.inputs, results, self.weights)


def dilated_residuals(g, layers):
    x = g.input(1, 4, "n", length=8 * layers)
    for layer in range(layers):
        d = 1 << layer % 4
        x = g.Add(g.Slice(x, [d], [END], [2]), g.Tanh(g.Conv(x, g.random(4, 4, 2), dilations=[d])))
    return [x]


def slices(g, layers):
    x = g.input("n", length=4 * layers)
    for _ in range(layers):
        x = g.Slice(x, [1], [-1])
    return [x]


def slices_and_pads(g, layers):
    x = g.input("n")
    for _ in range(layers):
        x = g.Pad(g.Slice(x, [2], [END]), [1, 1])
    return [x]


def clamped_slices(g, layers):
    x = g.input("n", length=4 * layers)
    for layer in range(layers):
        x = g.Tanh(g.Pad(g.Slice(x, [layer - 5000], [4000 - layer]), [1, 0]))
    return [x]


def strided_slices(g, layers):
    x = g.input("n")
    for _ in range(layers):
        half = g.Slice(x, [1], [END], [0], [2])
        x = g.Pad(g.Concat(half, g.Neg(half), axis=0), [1, 0])
    return [x]


def reversed_slices(g, layers):
    x = g.input("n")
    for _ in range(layers):
        x = g.Pad(g.Slice(x, [-2], [-END], [0], [-1]), [0, 1], mode="edge")
    return [x]


def halvings(g, layers):
    x = g.input("n")
    for _ in range(layers):
        x = g.Slice(x, [0], [END], [0], [2])
    return [x]


def reflections(g, layers):
    x = g.input("n", "m")
    for _ in range(layers):
        x = g.Slice(g.Pad(x, [2, 1, 0, 1], mode="reflect"), [1, 2], [-1, END])
    return [x]


def cropped_volumes(g, layers):
    x = g.input("d", "h", "w")
    for _ in range(layers):
        x = g.Softmax(g.Pad(g.Slice(x, [1, 1, 1], [END] * 3), [0, 0, 0, 1, 1, 1]), axis=0)
    return [x]


def computed_slices(g, layers):
    x = g.input("n")
    for _ in range(layers):
        third = g.Div(g.Shape(x), [3])
        x = g.Concat(g.Slice(x, third, [END]), g.Neg(g.Slice(x, [0], third)), axis=0)
    return [x]


def pyramids(g, layers):
    x = g.input(1, 4, "h", "w")
    for _ in range(layers):
        small = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
        x = g.Slice(g.Resize(small, "", np.float32([1, 1, 2, 2])), [0, 0], [-1, -1], [2, 3])
    return [x]


def convolutions(g, layers):
    x = g.input(1, 4, "h", "w")
    for _ in range(layers):
        x = g.Add(x, g.Tanh(g.Conv(x, g.random(4, 4, 3, 3) / 99, pads=[1] * 4)))
    return [x]


def shuffles(g, layers):
    x = g.input("n", 12)
    for layer in range(layers):
        x = g.Reshape(g.Transpose(g.Reshape(x, [0, 2 + layer % 3, -1]), perm=[0, 2, 1]), [0, 12])
    return [x]


def histories(g, steps):
    x = g.input("n", 3)
    for step in range(steps):
        x = g.Concat(g.Mul(g.input(f"n{step}", 3, length=1), g.ReduceMax(x)), x, axis=0)
    return [x]


def written_steps(g, steps):
    y, h = g.input(steps, "n"), g.input(1, "n")
    for step in range(steps):
        h = g.Neg(h)
        y = g.ScatterND(y, [[step]], h)
    return [y]


def every_layer_an_output(g, layers):
    xs = [g.input("n", length=layers)]
    for _ in range(layers):
        xs.append(g.Neg(g.Slice(xs[-1], [1], [END])))
    return xs[1:]


def slices_between_filters(g, layers):
    x = g.input("n", length=4 * layers)
    for _ in range(layers):
        x = g.Slice(x, [1], [END])
        x = g.Add(x, g.Cast(g.ReduceSum(g.NonZero(x)), to=TensorProto.FLOAT))
    return [x]


def wide_concatenation(g, parts):
    return [g.Tanh(g.Concat(*(g.input(f"n{part}", 3) for part in range(parts)), axis=0))]


def growing_concatenation(g, parts):
    x = g.input("n", 3)
    for part in range(parts):
        x = g.Concat(x, g.Neg(g.input(f"n{part}", 3)), axis=0)
    return [x]


def concatenated_windows(g, parts):
    x = g.input("n", 3, length=parts // 2)
    return [g.Concat(*(g.Slice(x, [part], [part + 3]) for part in range(parts)), axis=0)]


def unrolled_recurrence(g, steps):
    x, h = g.input("batch", steps, 8), g.input("batch", 8)
    w, r = g.name_of(g.random(8, 8)), g.name_of(g.random(8, 8))
    states = []
    for step in range(steps):
        h = g.Tanh(g.Add(g.MatMul(g.Gather(x, step, axis=1), w), g.MatMul(h, r)))
        states.append(g.Unsqueeze(h, [1]))
    return [g.Concat(*states, axis=1)]


def running_average(g, steps):
    x, h = g.input("batch", steps, 8), g.input("batch", 8)
    for step in range(steps):
        h = g.Add(g.Mul(h, np.float32(0.9)), g.Gather(x, step, axis=1))
    return [h]


def elementwise_chain(g, layers):
    x = g.input("n")
    for _ in range(layers):
        x = g.Abs(g.Add(g.Mul(x, np.float32(0.9)), g.random()))
    return [x]


def diamonds(g, layers):
    x = g.input("n", "n")
    for _ in range(layers):
        x = g.Add(g.Relu(x), g.Mul(g.Transpose(x), np.float32(-0.5)))
    return [x]


def many_ports(g, count):
    return [g.Relu(g.input(f"n{port}")) for port in range(count)]


def sum_of_inputs(g, count):
    return [g.Sum(*(g.input(f"n{port}") for port in range(count)))]


def namesakes(g, count):
    xs = [g.input("n") for _ in range(count)]
    return [g.Mul(xs[-1], x) for x in xs]


def filters(g, layers):
    x = g.input("n", length=50)
    for _ in range(layers):
        x = g.Neg(g.Compress(x, g.Less(x, np.float32(0.25))))
    return [x]


def branch(g, x, depth):
    taken, other = Writer(f"{g.prefix}t{len(g.nodes)}"), Writer(f"{g.prefix}e{len(g.nodes)}")
    y = taken.Abs(x)
    return g.If(
        g.Less(g.ReduceSum(x, keepdims=0), np.float32(99)),
        then_branch=taken.graph(branch(taken, y, depth - 1) if depth > 1 else y),
        else_branch=other.graph(other.Neg(x)),
    )


def branches(g, count):
    x = g.input("n")
    for _ in range(count):
        x = branch(g, x, 1)
    return [x]


def nested_branches(g, size):
    return [branch(g, g.input("n"), size // 10)]


def loop(g, x):
    """One trip, which makes the state longer."""
    body = Writer(f"{g.prefix}b{len(g.nodes)}")
    state, going = f"{body.prefix}x", f"{body.prefix}c"
    declared = (
        (f"{body.prefix}i", TensorProto.INT64, []),
        (going, TensorProto.BOOL, []),
        (state, TensorProto.FLOAT, [None]),
    )
    body.inputs = [helper.make_tensor_value_info(*declaration) for declaration in declared]
    y = body.Pad(state, [1, 0])
    graph = body.graph(body.Identity(going), y)
    graph.output[0].type.tensor_type.elem_type = TensorProto.BOOL
    return g.Loop(1, True, x, body=graph)


def loops(g, count):
    x = g.input("n")
    for _ in range(count):
        x = loop(g, x)
    return [x]


def write(family, size, path):
    """Saves the family's model of this size, and returns inputs for it."""
    g = Writer()
    graph = g.graph(*family(g, size))
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return g.feeds


FAMILIES = [
    dilated_residuals,
    slices,
    slices_and_pads,
    clamped_slices,
    strided_slices,
    reversed_slices,
    halvings,
    reflections,
    cropped_volumes,
    computed_slices,
    pyramids,
    convolutions,
    shuffles,
    histories,
    written_steps,
    every_layer_an_output,
    slices_between_filters,
    wide_concatenation,
    growing_concatenation,
    concatenated_windows,
    unrolled_recurrence,
    running_average,
    elementwise_chain,
    diamonds,
    many_ports,
    sum_of_inputs,
    namesakes,
    filters,
    branches,
    nested_branches,
    loops,
]
