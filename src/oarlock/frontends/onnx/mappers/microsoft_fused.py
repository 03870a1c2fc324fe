"""The fused ops that ONNX Runtime's optimisers write, taken apart again."""

from collections.abc import Callable
from typing import Any

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.onnx.mappers.layers import gemm
from oarlock.frontends.onnx.mappers.windows import conv
from oarlock.frontends.onnx.registry import Floats, choose, maps
from oarlock.ir import F32, I32, Size, Value

_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x: x,
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Tanh": ops.tanh,
    "LeakyRelu": ops.leaky_relu,
    "Clip": ops.clip,
    "HardSigmoid": ops.hard_sigmoid,
    "HardSwish": ops.hard_swish,
}


def plus(x: Value, bias: Value | None) -> Value:
    return x + bias if bias else x


@maps("com.microsoft.FusedConv", ignores={"kernel_shape"})
def fused_conv(
    X: Value,
    W: Value,
    B: Value | None = None,
    Z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    **attributes: Any,
) -> Value:
    function = choose("activation", activation, _ACTIVATIONS)
    return function(plus(conv(X, W, B, **attributes), Z), *activation_params)


@maps("com.microsoft.FusedGemm")
def fused_gemm(
    A: Value,
    B: Value,
    C: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    **attributes: Any,
) -> Value:
    function = choose("activation", activation, _ACTIVATIONS)
    return function(gemm(A, B, C, **attributes), *activation_alpha, *activation_beta)


@maps("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    A: Value,
    B: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    def turned(x: Value, batch: bool, matrix: bool) -> Value:
        return ops.transposed_if(matrix, ops.move_axis(x, 0, -2) if batch else x)

    return turned(A, transBatchA, transA) @ turned(B, transBatchB, transB) * alpha


@maps("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(A: Value, B: Value | None = None) -> Value:
    return ops.gelu(plus(A, B))


@maps("com.microsoft.FastGelu")
def fast_gelu(X: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(X, bias), approximate=True)


@maps("com.microsoft.QuickGelu")
def quick_gelu(X: Value, *, alpha: float = 1.702) -> Value:
    return ops.swish(X, alpha)


@maps("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    input: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, None, None, Value]:
    total = plus(input, bias) + skip
    return ops.layer_norm(total, gamma, beta, -1, epsilon), None, None, total


@maps("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    input: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, None, None, Value]:
    total = plus(input, bias) + skip
    return ops.rms_norm(total, gamma, -1, epsilon), None, None, total


@maps("com.microsoft.GatedRMSNorm")
def gated_rms_norm(
    X: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    """Each run of as many elements as there are scales is normalised by itself."""
    gates: dict[str, Callable[[Value], Value]] = {
        "silu": ops.swish,
        "swish": ops.swish,
        "sigmoid": ops.sigmoid,
    }
    heads = ops.reshape(ops.cast(X, F32), [*X.shape[:-1], X.shape[-1] // scale.shape[0], scale.shape[0]])
    y = ops.reshape(ops.rms_norm(heads, ops.cast(scale, F32), -1, epsilon), X.shape)
    return ops.narrowed(y * choose("activation", activation, gates)(ops.cast(gate, F32)), X.dtype)


@maps("com.microsoft.GatedAdd")
def gated_add(X: Value, Y: Value, gate: Value) -> Value:
    return X + Y * gate


@maps("com.microsoft.LinearAttentionGate")
def linear_attention_gate(
    a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None
) -> tuple[Value, Value | None]:
    return ops.narrowed(ops.softplus(ops.cast(a, F32) + dt_bias) * decay_scale, a.dtype), b and ops.sigmoid(b)


def lengths_in(mask: Value | None, batch: Size) -> Value:
    return ops.reduce_sum(ops.cast(ops.equal(mask, 1), I32), 1) if mask else ops.full([batch], 0, I32)


@maps("com.microsoft.EmbedLayerNormalization", ignores={"mask_index_type"})
def embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None = None,
    *tables: Value | None,
    epsilon: float = 1e-12,
) -> tuple[Value, Value, Value]:
    words, places, segments, gamma, beta, mask, position_ids = (*tables, None, None)[:7]
    if not (words and places):
        raise Unsupported("it needs tables for words and for positions")
    total = ops.take(words, input_ids) + ops.take(places, position_ids or ops.iota(input_ids.shape[1]))
    total = plus(total, segments and segment_ids and ops.take(segments, segment_ids))
    return ops.layer_norm(total, gamma, beta, -1, epsilon), lengths_in(mask, total.shape[0]), total
