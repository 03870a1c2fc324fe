"""Rules that work out at load time whatever does not depend on the inputs' contents."""

from oarlock import ops
from oarlock.errors import OarlockError
from oarlock.ir import Constant, Op, Symbol, Value, regions, run_node
from oarlock.passes.patterns import P, Values
from oarlock.passes.rules import Context, Decline, Outcome, rule

_SPREADING = (ops.Pointwise, ops.Broadcast, ops.Repeat, ops.Pad, ops.Iota, ops.Gather, ops.MatMul)
_ALWAYS_FOLDED = 1 << 16  # elements
_ALWAYS_WIDENED = 1 << 12
_MOST_GROWTH = 16
_LARGEST = 1 << 28  # elements to which anything may grow, however gradually
_MOST_SIZES = 64


@rule(P.op(*P.operands))
def fold_constant(op: Op, operands: Values, context: Context) -> Outcome:
    """f(constants) = a constant. Where f only moves elements, it is a view of the same memory."""
    arrays = [x.op.array for x in operands if isinstance(x.op, Constant)]
    if len(arrays) < len(operands) or op.symbols or regions(op) or isinstance(op, ops.Entropy):
        return None
    if (
        isinstance(op, ops.Dequantize | ops.DequantizeBlocks | ops.Unpack)
        and arrays[0].size > _ALWAYS_WIDENED
        and arrays[0].ndim > 1
    ):
        return Decline("quantised weights stay narrow")
    given = [array.size for array in arrays]
    most = max([_LARGEST, *given])
    if isinstance(op, _SPREADING):
        most = min(most, max(_ALWAYS_FOLDED, _MOST_GROWTH * sum(given)))
    if any(isinstance(count := y.type.count, int) and count > most for y in context.node.outputs):
        return Decline("the result would take far more memory than the operands")
    bound: dict[Symbol, int] = {}
    try:
        results = run_node(context.node, arrays, bound)
    except OarlockError as error:  # it may be in a branch that never runs
        return Decline(error.message)
    context.sizes.update(bound)
    return [Constant(result)() for result in results]


@rule(P.op(P.x, *P.others))
def fold_sizes(op: Op, x: Value, others: Values, context: Context) -> Outcome:
    """Arithmetic on a small tensor of sizes = the tensor of the sizes that result."""
    kinds = {type(operand.op) for operand in (x, *others)}
    if not kinds <= {ops.SizeTensor, Constant}:
        return None
    y = x if isinstance(op, ops.ReadSizes) else context.node.outputs[0]
    if not isinstance(y.type.count, int) or y.type.count > _MOST_SIZES:
        return None
    try:
        if (sizes := ops.known(y)) is None:
            return None
    except OarlockError as error:
        return Decline(error.message)
    if isinstance(op, ops.ReadSizes):
        context.sizes.update(zip(op.names, ops.sizes_of(x), strict=True))
    return [ops.size_tensor(sizes, y.dtype) if sizes.dtype == object else ops.constant(sizes)]


RULES = (fold_constant, fold_sizes)
