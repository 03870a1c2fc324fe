"""Rules that keep quantised tensors in integers: between layers, through them, and through activations."""

from collections import Counter

import numpy as np

from oarlock import ops
from oarlock.ir import F32, Array, Constant, Graph, Value, regions, run_node
from oarlock.ir.graph import in_order
from oarlock.ops import Dequantize, Quantize
from oarlock.passes.codes import QuantizedWeights
from oarlock.passes.constants import fold_constant
from oarlock.passes.patterns import P, Scalar, Values
from oarlock.passes.rules import Context, Decline, Outcome, rule

DEQUANTIZED = P.dequantize(P.codes, P.scale, P.zero)

_LONGEST_CHAIN = 64  # ops


def is_quantized(graph: Graph) -> bool:
    return any(
        isinstance(node.op, Quantize | Dequantize | ops.DequantizeBlocks | ops.IntegerLayer)
        or any(map(is_quantized, regions(node.op).values()))
        for node in graph.nodes
    )


@rule(P.op(*P.operands))
def fold_all_but_weights(context: Context) -> Outcome:
    """`fold_constant`, but what a layer may yet take as integers stays so."""
    is_kept = isinstance(context.node.op, Dequantize | ops.DequantizeBlocks) and context.node.output.rank > 1
    return None if is_kept and context.node.output.type.count != 1 else fold_constant.apply(context)


@rule(P.dequantize(P.quantize(P.x, P.step, P.inner), P.scale, P.zero), shared=True)
def make_codes_unsigned(
    dequantize: Dequantize, quantize: Quantize, x: Value, step: Value, inner: Value, scale: Value, zero: Value
) -> Outcome:
    """int8 codes = uint8 codes less 128, as x86's dot product takes them."""
    if zero.dtype != np.int8:
        return None
    inner, zero = (ops.bitcast(point, "uint8") ^ 128 for point in (inner, zero))
    unsigned = quantize.replace(low=quantize.low + 128, high=quantize.high + 128)
    return dequantize(unsigned(x, step, inner), scale, zero)


@rule(P.move(DEQUANTIZED, *P.others), shared=True)
def move_codes(
    move: ops.IndexMap | ops.Gather | ops.Pad | ops.Pool,
    dequantize: Dequantize,
    codes: Value,
    scale: Value,
    zero: Value,
    others: Values,
) -> Outcome:
    """move(dequantize(codes)) = dequantize(move(codes)), for one scale. So is the greatest of a window."""
    if scale.type.count != 1 or zero.type.count != 1 or max(scale.rank, zero.rank) > codes.rank:
        return None
    if isinstance(move, ops.Pad):
        if ops.scalar_of(others[0]) != 0:
            return Decline("the border is not of zeros")
        others = (ops.reshape(zero, ()),)
    if isinstance(move, ops.Pool) and not (move.combine == "maximum" and (ops.scalar_of(scale) or 0) > 0):
        return None
    return dequantize(move(codes, *others), ops.reshape(scale, ()), ops.reshape(zero, ()))


@rule(P.gather(P.divide(P.table, P.c), P.indices), shared=True)
def divide_after_gathering(gather: ops.Gather, table: Value, c: Value, indices: Value) -> Outcome:
    """gather(table / c) = gather(table) / c, so that a table of codes is never widened whole."""
    return gather(table, indices) / c if isinstance(table.op, Dequantize) and not c.rank else None


@rule(P.gather(DEQUANTIZED, P.indices), shared=True)
def gather_codes(
    gather: ops.Gather,
    dequantize: Dequantize,
    codes: Value,
    scale: Value,
    zero: Value,
    indices: Value,
    context: Context,
) -> Outcome:
    """gather(dequantize(table)) = dequantize(gather(table)), with the scales of the rows that are taken."""
    if not isinstance(codes.op, Constant) or codes.shape != context.node.inputs[0].shape:
        return None
    (axis,) = gather.axes
    parameters = (ops.reshape(p, [*[1] * (codes.rank - p.rank), *p.shape]) for p in (scale, zero))
    return dequantize(
        gather(codes, indices), *(p if p.shape[axis] == 1 else gather(p, indices) for p in parameters)
    )


@rule(P.transpose(DEQUANTIZED), shared=True)
def transpose_blocks(
    transpose: ops.Transpose, dequantize: ops.DequantizeBlocks, codes: Value, scale: Value, zero: Value
) -> Outcome:
    """The transpose of blocks = the blocks of the transposes."""
    operands = (transpose(x) if x.rank else x for x in (codes, scale, zero))
    return dequantize.replace(axis=transpose.axes.index(dequantize.axis))(*operands)


@rule(P.quantize(P.concat(*P.parts), P.scale, P.zero))
def quantize_parts(
    quantize: Quantize, concat: ops.Concat, parts: Values, scale: Value, zero: Value
) -> Outcome:
    """quantize(concat(a, b)) = concat(quantize(a), quantize(b)), for one scale."""
    return None if scale.rank or zero.rank else concat(*(quantize(x, scale, zero) for x in parts))


@rule(P.layer(P.x, P.w, *P.bias), shared=True)
def divide_scales(layer: ops.MatMul | ops.Convolution, x: Value, w: Value, bias: Values) -> Outcome:
    """dequantize(codes, scale) / c = dequantize(codes, scale / c), as closely as a layer's sums can tell."""
    a, b = _with_divided_scale(x), _with_divided_scale(w)
    return layer(a or x, b or w, *bias) if a or b else None


def _with_divided_scale(x: Value) -> Value | None:
    if isinstance(x.op, ops.IndexMap):
        return (moved := _with_divided_scale(x.node.inputs[0])) and x.op(moved)
    if x.op.name != "divide":
        return None
    dividend, divisor = x.node.inputs
    if not isinstance(dividend.op, Dequantize) or divisor.rank:
        return None
    codes, scale, zero = dividend.node.inputs
    return dividend.op(codes, scale / divisor, zero)


@rule(P.layer(DEQUANTIZED, P.w, *P.bias), shared=True)
def sum_in_integers(
    layer: ops.MatMul | ops.Convolution,
    dequantize: Dequantize,
    codes: Value,
    scale: Value,
    zero: Value,
    w: Value,
    bias: Values,
) -> Outcome:
    """layer(dequantize(x), dequantize(w)) + b = layer(x, w) * (x's scale * w's scale) + b, summed exactly."""
    if not (weights := QuantizedWeights.of(w) or QuantizedWeights.of_whole_floats(w)):
        return None
    if not ops.is_byte(codes.dtype) or scale.rank or zero.rank or weights.has_blocks:
        return Decline("it takes bytes, with one scale for the input and one for each column of weights")
    integers = ops.IntegerLayer(layer)(
        codes, zero, *map(ops.constant, (weights.codes, weights.zero_points[0]))
    )
    return sum(bias, ops.cast(integers, F32) * (scale * ops.constant(weights.scales[0])))


@rule(P.matmul(DEQUANTIZED, P.dequantize(P.b, P.b_scale, P.b_zero)), shared=True)
def multiply_codes(
    matmul: ops.MatMul, codes: Value, scale: Value, zero: Value, b: Value, b_scale: Value, b_zero: Value
) -> Outcome:
    """Likewise for a product of two activations."""
    if any(x.rank for x in (scale, zero, b_scale, b_zero)) or not all(
        ops.is_byte(x.dtype) for x in (codes, b)
    ):
        return None
    return ops.cast(ops.IntegerLayer(matmul)(codes, zero, b, b_zero), F32) * (scale * b_scale)


@rule(P.last(*P.operands))
def tabulate(last: Quantize | ops.MapBytes, context: Context) -> Outcome:
    """Any chain of elementwise ops from one byte to another = a table of its 256 results."""
    y = context.node.output
    if (x := _only_source(y, context)) is None or x in context.node.inputs:
        return None
    everything = np.arange(256, dtype=np.uint8).view(x.dtype)
    results: dict[Value, Array] = {x: everything}
    for node in in_order([y.node], lambda node: [v.node for v in node.inputs if v is not x]):
        results[node.output] = run_node(node, [results[v] for v in node.inputs], {})[0].reshape(-1)
    if y.dtype == x.dtype and (results[y] == everything).all():
        return x
    return ops.MapBytes(results[y].tobytes(), y.dtype)(x)


def _only_source(y: Value, context: Context) -> Value | None:
    """The earliest tensor of bytes that y is a function of, but none before one that is needed anyway."""
    reads: Counter[Value] = Counter({y: context.readers(y)})
    source, is_needed = None, False
    for _ in range(_LONGEST_CHAIN):
        x = max(reads, key=lambda value: value.node.serial)
        is_needed |= reads.pop(x) < context.readers(x)
        if x is not y and not reads and ops.is_byte(x.dtype) and x.shape == y.shape:
            source = x
            if is_needed:
                break
        operands = [v for v in x.node.inputs if not (isinstance(v.op, Constant) and v.type.count == 1)]
        if not isinstance(x.op, ops.Pointwise) or not operands:
            break
        reads.update(operands)
    return source


@rule(P.quantize(P.maximum(P.x, P.end), P.scale, P.zero), P.quantize(P.minimum(P.x, P.end), P.scale, P.zero))
def clip_codes(
    quantize: Quantize, x: Value, end: Scalar, scale: Scalar, zero: Scalar, context: Context
) -> Outcome:
    """quantize(max(x, c)) = max(quantize(x), quantize(c)), which a narrower range does for nothing."""
    clipped, *parameters = context.node.inputs
    if not scale > 0 or end != end:
        return None
    code = int(quantize.reference(*(np.array(n, F32) for n in (end, scale, zero))))
    narrower = quantize.replace(**{"low" if clipped.op.name == "maximum" else "high": code})
    return context.objection_to_regrouping(clipped) or narrower(x, *parameters)


@rule(P.quantize(P.x, P.scale, P.zero))
def quantize_by_multiplying(
    quantize: Quantize, x: Value, scale: Scalar, zero: Value, context: Context
) -> Outcome:
    """x / scale = x * (1 / scale), a factor that can join those of a layer."""
    if scale == 1 or not 2.0**-100 < scale < 2.0**100:
        return None
    return context.objection_to_regrouping(x) or quantize(x * (1 / scale), ops.constant(1.0), zero)


#: These must see a file's dequantised weights before they are folded.
FIRST_RULES = (
    fold_all_but_weights,
    make_codes_unsigned,
    move_codes,
    divide_after_gathering,
    gather_codes,
    transpose_blocks,
    quantize_parts,
    divide_scales,
    sum_in_integers,
    multiply_codes,
    tabulate,
)
RULES = (tabulate, clip_codes, quantize_by_multiplying)
