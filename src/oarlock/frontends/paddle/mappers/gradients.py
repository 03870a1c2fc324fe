"""The `_grad` ops of a legacy training program, derived from the forward ops' mappers."""

from collections.abc import Mapping
from typing import Any

from oarlock import ops
from oarlock.frontends.paddle.mappers import convolution, elementwise, normalization, pooling  # noqa: F401
from oarlock.frontends.paddle.registry import OPS, Spelling, maps, spelling_of
from oarlock.ir import Value, is_float

_DERIVED = "batch_norm conv2d conv2d_transpose depthwise_conv2d elementwise_add pool2d"
_FORWARD_RESULTS = "Out Output Y@GRAD Out@GRAD Output@GRAD SavedMean SavedVariance ReserveSpace".split()


class Gradient(Spelling):
    """Takes the forward op's inputs and `<result>@GRAD`, and gives `<input>@GRAD` for each float input."""

    def results(self, slots: Mapping[str, Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
        result = self.outputs[0]
        # An operand that is given twice still has a gradient for each slot.
        inputs = {
            slot: ops.Reshape(x.shape)(x) for slot, (x,) in slots.items() if slot not in _FORWARD_RESULTS
        }
        floats = {slot: x for slot, x in inputs.items() if is_float(x.dtype)}
        y = super().results(inputs, attrs)[result]
        gradients = ops.pull_back([y], slots[f"{result}@GRAD"], list(floats.values()))
        return {f"{slot}@GRAD": dx for slot, dx in zip(floats, gradients, strict=True)}


for _name in _DERIVED.split():
    _forward = spelling_of(_name)
    OPS.add(
        f"{_name}_grad",
        Gradient(_forward.function, OPS.converters, outputs=_forward.outputs, sources=_forward.sources),
    )


@maps("relu_grad", out="X@GRAD", dy="Out@GRAD")
def relu_gradient(Out: Value, dy: Value) -> Value:
    return ops.where(Out > 0, dy, 0)


@maps("reshape_grad reshape2_grad", out="X@GRAD", dy="Out@GRAD", ignores="ShapeTensor")
def reshape_gradient(dy: Value, X: Value | None = None, XShape: Value | None = None) -> Value:
    """XShape is an empty tensor that has a 0 and then the input's sizes."""
    return ops.reshape(dy, XShape.shape[1:] if XShape else (X or dy).shape)
