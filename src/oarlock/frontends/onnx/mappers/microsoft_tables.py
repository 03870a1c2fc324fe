"""Embeddings and weights that ONNX Runtime's quantisers store as codes."""

from functools import reduce

import numpy as np

from oarlock import ops
from oarlock.frontends.onnx.mappers.microsoft_fused import lengths_in
from oarlock.frontends.onnx.mappers.quantization import dequantize
from oarlock.frontends.onnx.registry import choose, maps
from oarlock.frontends.onnx.tensors import FourBits
from oarlock.ir import F32, I64, Value, require

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
#: Quantiles of the normal distribution, from the QLoRA paper.
_NF4 = (
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)


@maps("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only what is gathered is unpacked. An index that is out of range gives zeros."""
    axis, blocked = (ops.normalize_axis(given, data.rank) for given in (gather_axis, quantize_axis))
    n, is_packed = data.shape[axis], not isinstance(data.op, FourBits)
    require(not is_packed or bits == 8 or axis < data.rank - 1, "packed codes cannot be gathered one by one")
    index = ops.flatten(ops.cast(indices, I64))
    is_valid = (index >= -ops.size_tensor(n)) & (index < n)
    index = ops.where(is_valid, ops.where(index < 0, index + n, index), 0)

    def gathered(table: Value, index: Value) -> Value:
        rows = ops.take(table, index, axis)
        return ops.Unpack(bits)(rows) if is_packed and table.dtype == data.dtype else rows

    def spread(parameter: Value) -> Value:
        if axis == blocked:
            return gathered(parameter, index // block_size)
        return ops.spread_blocks(gathered(parameter, index), codes, blocked, block_size)

    codes = gathered(data, index)
    zeros = spread(zero_points) if zero_points else ops.constant(2 ** (bits - 1) * is_packed, data.dtype)
    y = ops.where(ops.along(is_valid, axis, data.rank), ops.dequantize(codes, spread(scales), zeros), 0)
    return ops.narrowed(ops.reshape(y, ops.replaced(y.shape, axis, *indices.shape)), scales.dtype)


@maps("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    input_ids: Value, segment_ids: Value | None = None, *operands: Value | None, epsilon: float = 1e-12
) -> tuple[Value, Value]:
    """The five tables, the mask, their scales and their zero points. Rows are looked up as codes."""
    tables, mask, scales, zero_points = operands[:5], operands[5], operands[6:11], operands[11:]
    indices = input_ids, ops.iota(input_ids.shape[1]), segment_ids, None, None
    words, places, segments, gamma, beta = (
        dequantize(ops.take(table, index) if index else table, scale, zero) if table and scale else None
        for table, index, scale, zero in zip(tables, indices, scales, zero_points, strict=True)
    )
    total = reduce(ops.add, filter(None, [words, places, segments]))
    return ops.layer_norm(total, gamma, beta, -1, epsilon), lengths_in(mask, total.shape[0])


@maps("com.microsoft.MatMulBnb4", ignores={"training_mode"})
def matmul_bnb4(
    A: Value,
    B: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: bool = True,
) -> Value:
    """Each code picks one of sixteen fractions of its block's greatest weight. The high bits come first."""
    levels = ops.constant(choose("quant_type", quant_type, {0: (*_FP4, *-_FP4), 1: _NF4}), F32)
    codes = ops.narrow(ops.flatten(ops.stack([B >> 4, B & 15], -1)), 0, 0, N * K)
    weights = ops.take(levels, codes) * ops.spread_blocks(ops.cast(absmax, F32), codes, 0, block_size)
    return A @ ops.cast(ops.transposed_if(transB, ops.reshape(weights, [N, K])), A.dtype)
