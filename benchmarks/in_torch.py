"""An optimised graph as a PyTorch module, so that both sides of the GPU race do the same arithmetic.

PyTorch thereby gets our folded batch norms, scales and constants for free.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import fx

from oarlock import ops
from oarlock.ir import Constant, Graph, Input, Node

_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}


def tensor(array: np.ndarray, device: str) -> torch.Tensor:
    wide = array.astype(np.float32) if array.dtype.name == "bfloat16" else array.copy()
    return torch.from_numpy(wide).to(device, getattr(torch, array.dtype.name))


def module(graph: Graph, device: str, channels_last: bool) -> fx.GraphModule:
    """`graph` must have fixed sizes and one output. The filters' memory format decides that of all else."""
    code, owner = fx.Graph(), torch.nn.Module()
    tracer, values = fx.proxy.GraphAppendingTracer(code), {}

    def weight(array: np.ndarray, is_filter: bool = False) -> fx.Proxy:
        layout = torch.channels_last if is_filter and channels_last else torch.contiguous_format
        owner.register_buffer(
            name := f"weight{len(code.nodes)}", tensor(array, device).contiguous(memory_format=layout)
        )
        return fx.Proxy(code.get_attr(name), tracer)

    for node in graph.nodes:
        if isinstance(node.op, Input):
            values[node.output] = fx.Proxy(code.placeholder(f"x{len(values)}"), tracer)
        elif isinstance(node.op, Constant):
            values[node.output] = weight(np.asarray(node.op.array))
        elif isinstance(node.op, ops.Convolution):
            values[node.output] = _convolution(node, values[node.inputs[0]], values[node.inputs[2]], weight)
        else:
            values[node.output] = _apply(node, *(values[x] for x in node.inputs))
    code.output(values[graph.outputs[0]].node)
    code.eliminate_dead_code()
    return fx.GraphModule(owner, code)


def _convolution(node: Node, x: Any, bias: Any, weight: Callable[..., fx.Proxy]) -> Any:
    op, w = node.op, np.asarray(node.inputs[1].op.array)
    (top, bottom), (left, right) = op.pads
    x, options = x.permute(0, 3, 1, 2), dict(stride=op.strides, dilation=op.dilations, groups=op.groups)
    if isinstance(op, ops.Conv):
        assert (top, left) == (bottom, right)
        y = F.conv2d(x, weight(w.transpose(3, 2, 0, 1), True), bias, padding=(top, left), **options)
    else:
        assert op.groups == 1
        options |= dict(padding=(top, left), output_padding=(top - bottom, left - right))
        y = F.conv_transpose2d(x, weight(w.transpose(2, 3, 0, 1), True), bias, **options)
    return y.permute(0, 2, 3, 1)


def _apply(node: Node, x: Any, *others: Any) -> Any:
    op, shape = node.op, node.output.shape
    match op:
        case ops.Elementwise():
            operands = [
                v if (n := ops.scalar_of(i)) is None else n for i, v in zip(node.inputs, (x, *others))
            ]
            if op.name in ("maximum", "minimum") and not isinstance(operands[1], fx.Proxy):
                return x.clamp_min(operands[1]) if op.name == "maximum" else x.clamp_max(operands[1])
            return (_OPERATORS.get(op.name) or getattr(torch, op.name))(*operands)
        case ops.MatMul():
            return x @ others[0]
        case ops.Reshape():
            return x.reshape(shape)
        case ops.Transpose():
            return x.permute(op.axes)
        case ops.Broadcast():
            return x.expand(shape)
        case ops.Slice():
            return x[tuple(slice(a, a + n * step, step) for a, n, step in zip(op.starts, shape, op.steps))]
        case ops.Concat():
            return torch.cat([x, *others], op.axis)
        case ops.Repeat(factors=(1, height, width, 1)):
            return F.interpolate(x.permute(0, 3, 1, 2), scale_factor=(height, width)).permute(0, 2, 3, 1)
        case ops.Repeat():
            spread = x.reshape([n for size in node.inputs[0].shape for n in (size, 1)])
            return spread.expand([n for factor in op.factors for n in (-1, factor)]).reshape(shape)
        case ops.Reduce(combine="add"):
            return x.sum(op.axes, keepdim=True)
        case ops.Pool(pads=((0, 0), (0, 0)), combine="maximum"):
            return F.max_pool2d(x.permute(0, 3, 1, 2), op.kernel, op.strides).permute(0, 2, 3, 1)
        case ops.Pool(pads=((0, 0), (0, 0)), combine="add"):
            sums = F.avg_pool2d(x.permute(0, 3, 1, 2), op.kernel, op.strides, divisor_override=1)
            return sums.permute(0, 2, 3, 1)
        case ops.Softmax():
            return x.softmax(op.axis)
        case ops.Standardize() if op.axes == (len(shape) - 1,):
            return F.layer_norm(x, shape[-1:], eps=op.epsilon)
    raise NotImplementedError(f"the GPU race has no PyTorch spelling of {op}")
