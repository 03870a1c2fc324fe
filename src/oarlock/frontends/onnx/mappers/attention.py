"""The attention ops of ONNX and ONNX Runtime, spelled out. A back end finds attention again."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from oarlock import ops
from oarlock.errors import ModelFileError, Unsupported
from oarlock.frontends.onnx.mappers.microsoft_fused import plus
from oarlock.frontends.onnx.mappers.microsoft_quantized import matmul_integer_to_float
from oarlock.frontends.onnx.registry import Ints, choose, maps
from oarlock.frontends.onnx.tensors import dtype_of
from oarlock.ir import BOOL, F16, I64, Size, Value, require, sizes
from oarlock.ops.conventions.pooling import LEAST

_FILTER = -10000.0


def _in_heads(x: Value, heads: int) -> Value:
    """[batch, tokens, heads * depth] as [batch, heads, tokens, depth]."""
    return ops.swap_axes(ops.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 1, 2)


def _joined(y: Value) -> Value:
    return ops.flatten(ops.swap_axes(y, 1, 2), 2)


def _for_each_head(x: Value, q: Value) -> Value:
    """Keys or values, repeated for the query heads that share them."""
    heads = x.shape[1]
    group = q.shape[1] // heads
    require(
        not isinstance(group, int) or group * heads == q.shape[1],
        "the heads of keys and values must divide those of the queries",
    )
    if group == 1:
        return x
    return ops.flatten(ops.broadcast_to(ops.expand_dims(x, 2), [*x.shape[:2], group, *x.shape[2:]]), 1, 2)


def _scores(q: Value, k: Value, scale: float) -> Value:
    return q @ ops.swap_axes(k, 2, 3) * (scale or ops.fixed(q.shape[-1], "a head's size") ** -0.5)


def _for_each_row(numbers: Value) -> Value:
    return ops.along(ops.cast(ops.reshape(numbers, [-1]), I64), 0, 4)


def _seen(mask: Value, scores: Value) -> Value:
    """From a flag for each key or each pair, or from each row's end and then perhaps each row's start."""
    if mask.rank > 1:
        require(mask.rank < 4, "a mask has at most three axes")
        return ops.expand_dims(mask, range(1, 5 - mask.rank)) > 0
    batch, keys = scores.shape[0], ops.positions(scores.shape, 3)
    has_starts = sizes.one_if_equal(mask.shape[0], 2 * batch)
    ends, starts = (_for_each_row(ops.narrow(mask, 0, first, batch)) for first in (0, batch * has_starts))
    return (keys < ends) & (keys >= starts * ops.size_tensor(has_starts))


def _fitted(x: Value, scores: Value) -> Value:
    """A mask or bias, whose open lengths of queries and keys are those of the scores."""
    rows = 1 if x.shape[2] == 1 else scores.shape[2]
    return ops.broadcast_to(x, [*x.shape[:2], rows, scores.shape[3]])


def _masked(
    scores: Value, mask: Value | None, bias: Value | None, penalty: float, past: Size | None
) -> Value:
    """If `past` is given, a query sees that many keys and then those up to its own. The last one sees all."""
    addend = mask and ops.cast(~_fitted(_seen(mask, scores), scores), scores.dtype) * penalty
    if past is not None:
        keys, queries = (ops.positions(scores.shape, axis) for axis in (3, 2))
        is_later = (keys > queries + ops.size_tensor(past)) & (queries < ops.size_tensor(scores.shape[2] - 1))
        lowest = np.finfo(F16).min if scores.dtype == F16 else LEAST
        addend = ops.where(is_later, ops.constant(lowest, scores.dtype), addend or 0)
    return plus(plus(scores, bias and _fitted(bias, scores)), addend)


def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    mask_filter_value: float = _FILTER,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0,
    unidirectional: bool = False,
    do_rotary: bool = False,
    past_present_share_buffer: bool = False,
) -> tuple[Value, Value | None]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported(
            "do_rotary and past_present_share_buffer are for GPUs", "optimise the file for a CPU"
        )
    parts = ops.split(projected, -1, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    q, k, v = (_in_heads(x, num_heads) for x in parts)
    present = ops.stack([k, v]) if k.shape == v.shape else None
    if past:
        require(present is not None, "with a past, keys and values must be of one size")
        k, v = ops.unstack(present := ops.concat([past, ops.stack([k, v])], 3))
    seen = k.shape[2] - q.shape[2] if unidirectional else None
    return _joined(
        ops.softmax(_masked(_scores(q, k, scale), mask, bias, mask_filter_value, seen)) @ v
    ), present


@maps("com.microsoft.Attention", ignores={"rotary_embedding_dim"})
def microsoft_attention(
    input: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    return _self_attention(plus(input @ weights, bias), mask_index, past, attention_bias, **attributes)


@maps("com.microsoft.QAttention")
def quantized_attention(
    input: Value,
    weight: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    projected = matmul_integer_to_float(
        input, weight, input_scale, weight_scale, input_zero_point, weight_zero_point, bias
    )
    return _self_attention(projected, mask_index, past, None, **attributes)


@maps("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _FILTER,
    scale: float = 0,
    unidirectional: bool = False,
) -> tuple[Value, Value, Value, Value]:
    """Keys and values with four axes are in heads already, and have their bias. Five axes pack several."""
    if past_sequence_length or cache_indirection:
        raise Unsupported("its cache is shared between beams", "export it without past_present_share_buffer")
    parts = [x for x in (query, key, value) if x]
    if parts[-1].rank == 5:
        packed, count = parts.pop(), 3 - len(parts)
        parts += (ops.flatten(ops.narrow(packed, 3, i, 1), 2) for i in range(count))
    require(len(parts) == 3, "it needs queries, keys and values")
    widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in parts]
    biases = ops.split(bias, 0, widths) if bias else [None] * 3
    q, k, v = (_in_heads(plus(x, b), num_heads) if x.rank == 3 else x for x, b in zip(parts, biases))
    if past_key and past_value:
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    seen = (past_key.shape[2] if past_key else 0) if unidirectional else None
    scores = _masked(_scores(q, k, scale), key_padding_mask, attention_bias, mask_filter_value, seen)
    return _joined(ops.softmax(scores) @ v), k, v, scores


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: bool, width: Size) -> Value:
    """The first `width` columns of x[batch, heads, tokens, depth] turn in pairs by their positions."""
    half = width // 2
    cos, sin = (ops.expand_dims(ops.take(ops.narrow(t, 1, 0, half), positions), 1) for t in (cos, sin))
    a, b = (ops.narrow(x, 3, i, half, 2) if interleaved else ops.narrow(x, 3, i * half, half) for i in (0, 1))
    pair = [a * cos - b * sin, b * cos + a * sin]
    turned = ops.flatten(ops.stack(pair, 4), 3) if interleaved else ops.concat(pair, 3)
    return ops.concat([turned, ops.narrow(x, 3, width, x.shape[3] - width)], 3)


def _counted_from(first: Value, tokens: Size) -> Value:
    return ops.reshape(first, [-1, 1]) + ops.iota(tokens)


@maps("com.microsoft.RotaryEmbedding", ignores={"scale", "is_packed_batching"})
def rotary_embedding(
    input: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """A single position is that of the first token."""
    x = input
    if input.rank == 3:
        x = _in_heads(input, num_heads or ops.fixed(input.shape[2] // (2 * cos_cache.shape[1]), "its heads"))
    positions = position_ids if position_ids.rank == 2 else _counted_from(position_ids, x.shape[2])
    y = _rotated(x, positions, cos_cache, sin_cache, interleaved, rotary_embedding_dim or x.shape[3])
    return _joined(y) if input.rank == 3 else y


def _written(past: Value | None, new: Value, places: Value, total: Size) -> Value:
    """The cache with room for at least `total` tokens, and the new ones in their places."""
    added = total if past is None else sizes.maximum(total - past.shape[2], 0)
    room = ops.full(ops.replaced(new.shape, 2, added), 0, new.dtype)
    return ops.Scatter((2,), "assign")(ops.concat([past, room], 2) if past else room, new, places)


@maps("com.microsoft.GroupQueryAttention", ignores={"kv_cache_bit_width"})
def group_query_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Size | None = None,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: bool = True,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    local_window_size: int = -1,
    scale: float = 0,
    softcap: float = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    sliding_window_cache: bool = False,
) -> tuple[Value, Value, Value, Value | None]:
    """Each row of the batch has a length of its own, and its tokens stand at the front of its cache."""
    if {k_quant_type, v_quant_type} != {"NONE"} or sliding_window_cache:
        raise Unsupported("its cache is quantised, or drops old tokens", "export it with a plain cache")
    if seqlens_k is None or total_sequence_length is None or (do_rotary and not (cos_cache and sin_cache)):
        raise ModelFileError("it needs seqlens_k and total_sequence_length, and for do_rotary its two caches")
    if key and value:
        q, k, v = _in_heads(query, num_heads), _in_heads(key, kv_num_heads), _in_heads(value, kv_num_heads)
    else:
        q, k, v = ops.split(
            _in_heads(query, num_heads + 2 * kv_num_heads), 1, [num_heads, *[kv_num_heads] * 2]
        )
    if q_norm_weight and k_norm_weight:
        q = ops.rms_norm(q, q_norm_weight, -1, q_norm_epsilon or qk_norm_epsilon)
        k = ops.rms_norm(k, k_norm_weight, -1, k_norm_epsilon or qk_norm_epsilon)

    tokens, total, lengths = q.shape[2], total_sequence_length, _for_each_row(seqlens_k) + 1
    fresh = _for_each_row(query_seqlens) if query_seqlens else ops.size_tensor(tokens)
    positions = _counted_from(ops.maximum(lengths - fresh, 0), tokens)
    places = ops.expand_dims(positions, [1, 3])
    if do_rotary and cos_cache and sin_cache:
        turns = positions
        if position_ids:  # a first prompt counts on from the first of them
            counted = _counted_from(ops.narrow(ops.flatten(position_ids), 0, 0, 1), tokens)
            turns = ops.where(
                ops.equal(ops.size_tensor(total), ops.size_tensor(tokens)), counted, position_ids
            )
        q, k = (
            _rotated(x, turns, cos_cache, sin_cache, rotary_interleaved, 2 * cos_cache.shape[1])
            for x in (q, k)
        )
    presents = _written(past_key, k, places, total), _written(past_value, v, places, total)
    k, v = (_for_each_head(ops.narrow(x, 2, 0, total), q) for x in presents)

    scores = _scores(q, k, scale)
    scores = ops.tanh(scores / softcap) * softcap if softcap else scores
    scores = plus(scores, attention_bias and _fitted(ops.narrow(attention_bias, 3, 0, total), scores))
    keys = ops.positions(scores.shape, 3)
    is_seen = keys < lengths
    if causal:
        is_seen &= keys <= places
    if local_window_size >= 0:
        is_seen &= keys > places - local_window_size
    masked = ops.where(is_seen, scores, -np.inf)
    if head_sink or smooth_softmax == 1:
        sink = ops.along(head_sink, 1, 4) if head_sink else ops.constant(0, q.dtype)
        masked = ops.concat([masked, ops.broadcast_to(sink, [*q.shape[:3], 1])], 3)
    weights = ops.narrow(ops.softmax(masked), 3, 0, total)
    return (
        _joined(weights @ v),
        *presents,
        choose("qk_output", qk_output, {0: None, 1: ops.where(is_seen, scores, 0), 2: weights}),
    )


@maps("Attention", since=24)
def attention(
    Q: Value,
    K: Value,
    V: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: bool = False,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Value, Value, Value, Value]:
    """A mask that is too short hides the keys after it. A query that sees no key gives zeros."""
    heads = q_num_heads, kv_num_heads, kv_num_heads
    q, k, v = (_in_heads(x, n) if x.rank == 3 else x for x, n in zip((Q, K, V), heads))
    if past_key and past_value:
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    root = math.sqrt(ops.fixed(q.shape[3], "a head's size") ** -0.5 if scale is None else scale)
    raw = (q * root) @ ops.swap_axes(_for_each_head(k, q) * root, 2, 3)
    capped = ops.tanh(raw / softcap) * softcap if softcap > 0 else raw

    keys, queries = (ops.positions(raw.shape, axis) for axis in (3, 2))
    places, conditions, bias = queries + ops.size_tensor(past_key.shape[2] if past_key else 0), [], None
    if nonpad_kv_seqlen is not None:
        places = queries + _for_each_row(nonpad_kv_seqlen) - ops.size_tensor(q.shape[2])
        conditions.append(keys < _for_each_row(nonpad_kv_seqlen))
    if is_causal or right_window_size >= 0:
        conditions.append(keys <= places + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        conditions.append(keys >= places - left_window_size)
    zero = ops.constant(0, q.dtype)
    if attn_mask is not None:
        bias = (
            ops.where(attn_mask, zero, -np.inf) if attn_mask.dtype == BOOL else ops.cast(attn_mask, q.dtype)
        )
        bias = ops.pad_axis(bias, -1, 0, raw.shape[3] - bias.shape[-1], -np.inf)
    if conditions:
        bias = plus(ops.where(reduce(operator.and_, conditions), zero, -np.inf), bias)
    masked = plus(capped, bias)

    weights = ops.softmax(ops.cast(masked, dtype_of(softmax_precision)) if softmax_precision else masked)
    weights = ops.cast(weights, q.dtype)
    if bias:
        weights = ops.where(ops.equal(ops.reduce_max(bias, -1, keepdims=True), -np.inf), zero, weights)
    y = weights @ _for_each_head(v, q)
    shown = choose(
        "qk_matmul_output_mode", qk_matmul_output_mode, dict(enumerate([raw, capped, masked, weights]))
    )
    return _joined(y) if Q.rank == 3 else y, k, v, shown


@maps("Attention", since=23)
def attention_23(
    Q: Value,
    K: Value,
    V: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    **attributes: Any,
) -> tuple[Value, Value, Value, Value]:
    """Here a mask with one column stands for all keys."""
    if attn_mask is not None:
        keys = K.shape[-2] + (past_key.shape[2] if past_key else 0)
        attn_mask = ops.expand(attn_mask, [*attn_mask.shape[:-1], keys])
    return attention(Q, K, V, attn_mask, past_key, past_value, **attributes)
