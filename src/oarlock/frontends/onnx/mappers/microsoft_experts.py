"""Mixtures of experts. The tokens are sorted by expert, so that each one's layers are plain products."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.mapping import MOST_PARTS
from oarlock.frontends.onnx.mappers.microsoft_fused import plus
from oarlock.frontends.onnx.mappers.microsoft_quantized import matmul_n_bits
from oarlock.frontends.onnx.registry import choose, maps
from oarlock.ir import F32, I64, Value, require, sizes

#: A layer of every expert: its result for an expert's number and that expert's tokens.
Layer: TypeAlias = Callable[[int, Value], Value]

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": ops.relu,
    "gelu": partial(ops.gelu, approximate=True),
    "silu": ops.swish,
    "identity": lambda x: x,
}


def _own(stacked: Value | None, expert: int) -> Any:
    return stacked and ops.squeeze(ops.narrow(stacked, 0, expert, 1), 0)


def _activated(
    x: Value,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1,
    activation_beta: float = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
) -> Value:
    if activation_type != "swiglu":
        return choose("activation_type", activation_type, _ACTIVATIONS)(x)
    half = x.shape[1] // 2
    shape, axis = choose("swiglu_fusion", swiglu_fusion, {1: ([half, 2], 2), 2: ([2, half], 1)})
    gate, linear = ops.unstack(ops.reshape(x, [x.shape[0], *shape]), axis)
    linear = ops.clip(linear, -swiglu_limit, swiglu_limit) + activation_beta
    return ops.swish(ops.minimum(gate, swiglu_limit), activation_alpha) * linear


def _mixture(
    input: Value,
    router_probs: Value,
    up: Layer,
    down: Layer,
    is_normalized: bool,
    *,
    k: int = 1,
    use_sparse_mixer: bool = False,
    **activation: Any,
) -> Value:
    experts = ops.fixed(router_probs.shape[-1], "the number of experts")
    if use_sparse_mixer or experts > MOST_PARTS:
        raise Unsupported(f"the sparse mixer is not supported, nor are over {MOST_PARTS} experts")
    tokens, logits = ops.flatten(input, 0, -2), ops.cast(router_probs, F32)
    best, chosen = ops.top_k(logits, k)
    shares = ops.softmax(best) if is_normalized else ops.take_along_axis(ops.softmax(logits), chosen, 1)
    order, pairs = ops.argsort(ops.flatten(chosen)), chosen.type.count
    is_before = ops.reshape(chosen, [pairs, 1]) < ops.iota(experts - 1) + 1
    edges = [0, *ops.sizes_of(ops.reduce_sum(ops.cast(is_before, I64), 0)), pairs]
    rows = ops.take(tokens, order // k)

    def results_of(expert: int) -> Value:
        x = ops.narrow(rows, 0, edges[expert], edges[expert + 1] - edges[expert])
        return down(expert, _activated(up(expert, x), **activation))

    results = ops.take(
        ops.concat([*map(results_of, range(experts))]), ops.reshape(ops.argsort(order), chosen.shape)
    )
    y = ops.reduce_sum(ops.cast(results, F32) * ops.expand_dims(shares, 2), 1)
    return ops.narrowed(ops.reshape(y, input.shape), input.dtype)


def _refuse(*operands: Value | None) -> None:
    if any(operands):
        raise Unsupported(
            "each expert can have only two layers, and the router one input", hint="export it for the CPU"
        )


@maps("com.microsoft.MoE")
def mixture_of_experts(
    input: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None = None,
    fc2_weights: Value | None = None,
    fc2_bias: Value | None = None,
    *others: Value | None,
    normalize_routing_weights: bool = False,
    **attributes: Any,
) -> Value:
    def layer(weights: Value | None, bias: Value | None, expert: int, x: Value) -> Value:
        return plus(
            x @ ops.swap_axes(ops.reshape(_own(weights, expert), [-1, x.shape[1]]), 0, 1), _own(bias, expert)
        )

    _refuse(*others)
    up, down = partial(layer, fc1_weights, fc1_bias), partial(layer, fc2_weights, fc2_bias)
    return _mixture(input, router_probs, up, down, normalize_routing_weights, **attributes)


@maps("com.microsoft.QMoE", ignores={"normalize_routing_weights"})
def quantized_mixture_of_experts(
    input: Value,
    router_probs: Value,
    *operands: Value | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Value:
    """The operands are codes, scales and a bias for each of three layers, and then their zero points.

    ONNX Runtime always makes the chosen experts' shares add up to 1.
    """
    require(
        quant_type == "int" and weights_prepacked < 1, "the weights must be integers in their plain order"
    )
    operands += (None,) * (11 - len(operands))
    _refuse(*operands[6:9], *operands[11:])

    def layer(number: int, expert: int, x: Value) -> Value:
        stacked = *operands[3 * number : 3 * number + 3], operands[9 + number]
        codes, scales, bias, zero_points = (_own(operand, expert) for operand in stacked)
        K = sizes.as_int(x.shape[1])
        return matmul_n_bits(
            x,
            codes,
            scales,
            zero_points,
            None,
            bias,
            K=K,
            N=scales.shape[0],
            bits=expert_weight_bits,
            block_size=block_size if scales.rank == 2 else K,
            accuracy_level=accuracy_level,
        )

    up, down = partial(layer, 0), partial(layer, 1)
    return _mixture(input, router_probs, up, down, True, **attributes)
