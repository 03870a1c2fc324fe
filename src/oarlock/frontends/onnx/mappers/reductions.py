"""Ops that combine the elements along axes."""

from collections.abc import Callable
from functools import partial

from oarlock import ops
from oarlock.frontends.onnx.registry import Ints, maps
from oarlock.ir import F64, Value, compute_dtype, is_float, sizes

Reduction = Callable[[Value, Ints, bool], Value]


def _in_floats(reduction: Reduction) -> Reduction:
    def widened(x: Value, axes: Ints, keepdims: bool) -> Value:
        wide = compute_dtype(x.dtype) if is_float(x.dtype) else F64
        return ops.cast(reduction(ops.cast(x, wide), axes, keepdims), x.dtype)

    return widened


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": ops.reduce_sum,
    "ReduceMean": ops.mean,
    "ReduceProd": ops.reduce_prod,
    "ReduceMax": ops.reduce_max,
    "ReduceMin": ops.reduce_min,
    "ReduceL1": lambda x, *how: ops.reduce_sum(abs(x), *how),
    "ReduceSumSquare": lambda x, *how: ops.reduce_sum(x * x, *how),
    "ReduceL2": _in_floats(lambda x, *how: ops.sqrt(ops.reduce_sum(x * x, *how))),
    "ReduceLogSum": _in_floats(lambda x, *how: ops.log(ops.reduce_sum(x, *how))),
    "ReduceLogSumExp": _in_floats(ops.logsumexp),
}


def _reduce(
    reduction: Reduction,
    data: Value,
    axes: Ints = (),
    *,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Value:
    return reduction(data, axes if axes or noop_with_empty_axes else tuple(range(data.rank)), keepdims)


def _arg(
    extreme: Callable[..., Value],
    data: Value,
    *,
    axis: int = 0,
    keepdims: bool = True,
    select_last_index: bool = False,
) -> Value:
    return extreme(data, axis, keepdims, select_last_index)


def _cumulative(
    combine: ops.Combiner, x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    return ops.scan(combine, x, axis, exclusive, reverse)


def _hardmax(x: Value, axis: int) -> Value:
    if x.type.count == 0:
        return x
    return ops.cast(ops.equal(ops.argmax(x, axis, True), ops.positions(x.shape, axis)), x.dtype)


def _along_axis(function: Callable[[Value, int], Value], input: Value, *, axis: int = -1) -> Value:
    return function(input, axis)


def _from_axis_on(function: Callable[[Value, int], Value], input: Value, *, axis: int = 1) -> Value:
    """Before opset 13, all the axes from `axis` on count as one."""
    axis = ops.normalize_axis(axis, input.rank)
    rows = ops.reshape(input, [*input.shape[:axis], sizes.product(input.shape[axis:])])
    return ops.reshape(function(rows, axis), input.shape)


for _name, _reduction in _REDUCTIONS.items():
    maps(_name)(partial(_reduce, _reduction))
for _name, _function in ("Softmax", ops.softmax), ("LogSoftmax", ops.log_softmax), ("Hardmax", _hardmax):
    maps(_name)(partial(_from_axis_on, _function))
    maps(_name, since=13)(partial(_along_axis, _function))
maps("ArgMax")(partial(_arg, ops.argmax))
maps("ArgMin")(partial(_arg, ops.argmin))
maps("CumSum")(partial(_cumulative, "add"))
maps("CumProd")(partial(_cumulative, "multiply"))
