"""Matrix products and normalisation."""

from oarlock import ops
from oarlock.frontends.onnx.registry import maps
from oarlock.ir import F32, F64, DType, Value, compute_dtype, is_float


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


@maps("Det")
def det(X: Value) -> Value:
    return ops.cast(ops.determinant(ops.cast(X, compute_dtype(X.dtype))), X.dtype)


@maps("com.microsoft.Inverse")
def inverse(X: Value) -> Value:
    return ops.cast(ops.inverse(ops.cast(X, compute_dtype(X.dtype))), X.dtype)


@maps("BatchNormalization", since=7)
def batch_normalization(
    X: Value,
    scale: Value,
    B: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
) -> tuple[Value, ...]:
    """In training the statistics are the batch's own, and the stored ones move towards them."""
    if training_mode:
        wide, others = ops.cast(X, compute_dtype(X.dtype)), [0, *range(2, X.rank)]
        own = ops.cast(ops.mean(wide, others), mean.dtype), ops.cast(ops.variance(wide, others), var.dtype)
        moved = (old * momentum + new * (1 - momentum) for old, new in zip((mean, var), own))
        return ops.batch_norm(X, scale, B, own[0], own[1], epsilon), *moved
    if not spatial and X.rank > 2:  # each element of a sample has statistics of its own
        scale, B, mean, var = map(ops.flatten, (scale, B, mean, var))
        return (ops.reshape(ops.batch_norm(ops.flatten(X, 1), scale, B, mean, var, epsilon), X.shape),)
    return (ops.batch_norm(X, scale, B, mean, var, epsilon),)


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
