"""Matrix products and normalisation."""

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.onnx.registry import maps
from oarlock.ir import F32, F64, DType, Value, is_float


@maps("MatMul")
def matmul(A: Value, B: Value) -> Value:
    return A @ B


@maps("Gemm", ignores={"broadcast"})
def gemm(
    A: Value,
    B: Value,
    C: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    y = ops.transposed_if(transA, A) @ ops.transposed_if(transB, B)
    dtype = A.dtype if is_float(A.dtype) or alpha == beta == 1 else F64

    def scaled(x: Value, factor: float) -> Value:
        return ops.cast(x, dtype) if factor == 1 else ops.cast(x, dtype) * factor

    return ops.cast(scaled(y, alpha) + scaled(C, beta) if C and beta else scaled(y, alpha), A.dtype)


@maps("Einsum")
def einsum(*inputs: Value, equation: str) -> Value:
    return ops.einsum(equation, *inputs)


@maps("BatchNormalization", since=7, ignores={"momentum"})
def batch_normalization(
    X: Value,
    scale: Value,
    B: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    spatial: bool = True,
    training_mode: bool = False,
) -> Value:
    if training_mode:
        raise Unsupported("only stored statistics are supported", hint="export the model in eval mode")
    if not spatial and X.rank > 2:  # each element of a sample has statistics of its own
        flat = (ops.flatten(statistic) for statistic in (scale, B, mean, var))
        return ops.reshape(batch_normalization(ops.flatten(X, 1), *flat, epsilon=epsilon), X.shape)
    return ops.batch_norm(X, scale, B, mean, var, epsilon)


@maps("InstanceNormalization")
def instance_normalization(input: Value, scale: Value, B: Value, *, epsilon: float = 1e-5) -> Value:
    return ops.instance_norm(input, scale, B, epsilon)


@maps("GroupNormalization", since=21, ignores={"stash_type"})
def group_normalization(
    X: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    return ops.group_norm(X, scale, bias, num_groups, epsilon)


@maps("LayerNormalization")
def layer_normalization(
    X: Value,
    Scale: Value,
    B: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = F32,
    outputs: int,
) -> tuple[Value, ...]:
    y = ops.layer_norm(X, Scale, B, axis, epsilon)
    if outputs == 1:
        return (y,)
    x, axes = ops.cast(X, stash_type), range(ops.normalize_axis(axis, X.rank), X.rank)
    return y, ops.mean(x, axes, True), ops.rsqrt(ops.variance(x, axes, True) + epsilon)


@maps("RMSNormalization", "SimplifiedLayerNormalization", ignores={"stash_type"})
def rms_normalization(X: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5) -> Value:
    return ops.rms_norm(ops.cast(X, scale.dtype), scale, axis, epsilon)


@maps("LpNormalization")
def lp_normalization(input: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = ops.norm(input, p, axis, True)
    return ops.where(ops.equal(norm, 0), 0, input / norm)


@maps("LRN")
def lrn(X: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return ops.local_response_norm(X, (size - 1) // 2, size // 2, alpha / size, beta, bias)
