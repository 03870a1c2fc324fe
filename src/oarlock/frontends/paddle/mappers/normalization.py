"""Normalisation layers, softmax, dropout, and the layout transfers that softmax can bring with it."""

from oarlock import ops
from oarlock.errors import GraphError, Unsupported
from oarlock.frontends.paddle.arguments import Ints, Scalar, as_tensor
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Value, require
from oarlock.ops.conventions.data_formats import channel_axis

_EVAL_HINT = "call eval() on the model before saving it"
_LEAST_LOGIT = -64  # Paddle raises a logit that is further below the largest, so no probability is 0
NHWC, NCHW = 1, 2  # the layout codes of transfer_layout


@maps(
    "batch_norm sync_batch_norm",
    "batch_norm sync_batch_norm_(X, Mean, Variance, Scale, Bias)",
    out="Y MeanOut VarianceOut",
    data_layout="data_format",
    momentum="MomentumTensor",
)
def batch_norm(
    X: Value,
    Mean: Value | None = None,
    Variance: Value | None = None,
    Scale: Value | None = None,
    Bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    momentum: Scalar = 0.9,
    data_layout: str = "NCHW",
    is_test: bool = False,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    fuse_with_relu: bool = False,
) -> tuple[Value, ...]:
    """Outside inference, the statistics are the batch's own, and the stored ones move towards them."""
    axis = ops.normalize_axis(channel_axis(data_layout), X.rank)
    scale, bias = (
        Scale or ops.full([X.shape[axis]], 1, X.dtype),
        Bias or ops.full([X.shape[axis]], 0, X.dtype),
    )
    if has_fixed_statistics(is_test, use_global_stats, trainable_statistics):
        if not (Mean and Variance):
            raise GraphError("the stored Mean and Variance are missing")
        y = ops.batch_norm(X, scale, bias, Mean, Variance, epsilon, axis)
        return ops.relu(y) if fuse_with_relu else y, Mean, Variance
    require(not fuse_with_relu, "fuse_with_relu is only for inference")
    others = [other for other in range(X.rank) if other != axis]
    y = affine_channel(ops.standardize(X, others, epsilon), scale, bias, data_layout=data_layout)
    y = ops.where(ops.equal(ops.size_tensor(X.type.count), X.shape[axis]), X, y)  # a lone number is copied
    if not (Mean and Variance):
        return (y,)
    if all(X.shape[other] == 1 for other in others):  # Paddle passes a single sample through
        return X, Mean, Variance
    wide, kept = ops.cast(X, Mean.dtype), as_tensor(momentum, Mean.dtype)
    mean, variance = ops.mean(wide, others), ops.variance(wide, others)
    return y, Mean * kept + mean * (1 - kept), Variance * kept + variance * (1 - kept)


def has_fixed_statistics(is_test: bool, use_global_stats: bool, trainable_statistics: bool) -> bool:
    return use_global_stats or (is_test and not trainable_statistics)


@maps("affine_channel", "affine_channel(X, Scale, Bias)")
def affine_channel(X: Value, Scale: Value, Bias: Value, *, data_layout: str = "NCHW") -> Value:
    scale, bias = (ops.along(ops.cast(v, X.dtype), channel_axis(data_layout), X.rank) for v in (Scale, Bias))
    return X * scale + bias


@maps("layer_norm", "layer_norm(X, Scale, Bias)", out="Y")
def layer_norm(
    X: Value,
    Scale: Value | None = None,
    Bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Value:
    def unflattened(v: Value | None) -> Value | None:
        return v if v is None or X.rank - begin_norm_axis == 1 else ops.reshape(v, X.shape[begin_norm_axis:])

    return ops.layer_norm(X, unflattened(Scale), unflattened(Bias), begin_norm_axis, epsilon)


@maps(
    "fused_rms_norm_quant",
    "fused_rms_norm_quant(x, bias, residual, norm_weight, norm_bias)",
    out="out residual_out",
)
def fused_rms_norm(
    x: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    norm_weight: Value | None = None,
    norm_bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
    quant_scale: float = -1,
) -> tuple[Value, Value]:
    if quant_scale > 0:
        raise Unsupported("a quantised result is not supported", hint="export it with quant_scale=-1")
    total = sum(filter(None, [residual, bias]), x)
    weight, shift = (v and ops.reshape(v, x.shape[begin_norm_axis:]) for v in (norm_weight, norm_bias))
    y = ops.rms_norm(total, weight, begin_norm_axis, epsilon)
    return y + shift if shift else y, total


@maps("rms_norm", out="out residual_out y", second="scale bias")
@maps("", "rms_norm(x, second, residual, norm_weight, norm_bias)", out="y other")
def rms_norm(
    x: Value,
    second: Value | None = None,
    residual: Value | None = None,
    norm_weight: Value | None = None,
    norm_bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    normalized_shape: Ints = (),
    begin_norm_axis: int = 1,
    quant_scale: float = -1,
) -> tuple[Value | None, ...]:
    """Before Paddle 3.3 this was the fused op's name. Now it takes a weight and a shape, and writes `y`."""
    if not norm_weight:
        y = ops.rms_norm(x, second, x.rank - max(len(normalized_shape), 1), epsilon)
        return y, None, y
    return fused_rms_norm(
        x,
        second,
        residual,
        norm_weight,
        norm_bias,
        epsilon=epsilon,
        begin_norm_axis=begin_norm_axis,
        quant_scale=quant_scale,
    )


@maps("group_norm", "group_norm(X, Scale, Bias)", out="Y", data_layout="data_format")
def group_norm(
    X: Value,
    Scale: Value | None = None,
    Bias: Value | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
) -> Value:
    return ops.group_norm(X, Scale, Bias, groups, epsilon, channel_axis(data_layout))


@maps("instance_norm", "instance_norm(X, Scale, Bias)", out="Y")
def instance_norm(
    X: Value, Scale: Value | None = None, Bias: Value | None = None, *, epsilon: float = 1e-5
) -> Value:
    return ops.instance_norm(X, Scale, Bias, epsilon)


@maps("lrn", "lrn(X)")
def lrn(
    X: Value, *, n: int = 5, k: float = 2, alpha: float = 1e-4, beta: float = 0.75, data_format: str = "NCHW"
) -> Value:
    return ops.local_response_norm(X, (n - 1) // 2, n // 2, alpha, beta, k, channel_axis(data_format))


@maps("norm", "norm(X)", out="Out Norm")
def l2_normalize(X: Value, *, axis: int, epsilon: float = 1e-10) -> tuple[Value, Value]:
    length = ops.sqrt(ops.reduce_sum(X * X, axis, keepdims=True) + epsilon)
    return X / length, length


@maps("softmax", "softmax(X)")
def softmax(X: Value, *, axis: int = -1) -> Value:
    return ops.softmax(X, axis, _LEAST_LOGIT) if X.rank else ops.full_like(X, 1)


@maps("log_softmax", "log_softmax(X)")
def log_softmax(X: Value, *, axis: int = -1) -> Value:
    if not X.rank:
        return ops.full_like(X, 0)
    return ops.log_softmax(ops.maximum(X - ops.reduce_max(X, axis, keepdims=True), _LEAST_LOGIT), axis)


@maps(
    "dropout",
    "dropout(X, Seed, dropout_prob)",
    ignores="Seed",
    dropout_prob="p",
    dropout_implementation="mode",
)
def dropout(
    X: Value,
    *,
    is_test: bool = False,
    dropout_prob: float = 0.5,
    dropout_implementation: str = "downgrade_in_infer",
) -> Value:
    if not is_test and dropout_prob:
        raise Unsupported("is_test=False asks for random masks", hint=_EVAL_HINT)
    # Paddle's default mode rescales at inference, so this op is not always the identity.
    return X if dropout_implementation == "upscale_in_train" else X * (1 - dropout_prob)


@maps("transfer_layout")
def transfer_layout(X: Value, *, dst_layout: int, src_layout: int = -1) -> Value:
    """Transposes to `dst_layout` from the other one."""
    require(X.rank == 4, f"only a tensor of rank 4 has a layout to transfer, not {X.type}")
    require(dst_layout in (NHWC, NCHW), f"dst_layout={dst_layout} is neither 1 (NHWC) nor 2 (NCHW)")
    require(src_layout != dst_layout, f"src_layout and dst_layout are both {dst_layout}")
    return ops.move_axis(X, 1, -1) if dst_layout == NHWC else ops.move_axis(X, -1, 1)
