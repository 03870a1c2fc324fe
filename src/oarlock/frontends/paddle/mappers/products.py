"""Matrix products, under their many names."""

from oarlock import ops
from oarlock.frontends.paddle.arguments import Floats, Ints, Tensors
from oarlock.frontends.paddle.mappers import elementwise, onednn, shaping
from oarlock.frontends.paddle.mappers.convolution import activated
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Value, require
from oarlock.ops.conventions.arithmetic import flattened_matmul


@maps(
    "matmul matmul_v2 bmm",
    "matmul legacy_matmul bmm(X, Y)",
    trans_x="transpose_X transpose_x",
    trans_y="transpose_Y transpose_y",
)
def matmul(
    X: Value,
    Y: Value,
    *,
    trans_x: bool = False,
    trans_y: bool = False,
    alpha: float = 1,
    Scale_x: float = 1,
    Scale_y: float = 1,
    Scale_out: float = 1,
    force_fp32_output: bool = False,
) -> Value:
    if takes_codes := ops.is_byte(X.dtype):
        X, Y = onednn.real(X, Scale_x), onednn.real(Y, Scale_y)
    product = ops.transposed_if(trans_x, X) @ ops.transposed_if(trans_y, Y)
    y = product if alpha == 1 else product * alpha
    return onednn.result(y, Scale_out, force_fp32_output) if takes_codes else y


@maps("mul", "matmul_with_flatten(X, Y)")
def mul(
    X: Value,
    Y: Value,
    *,
    x_num_col_dims: int = 1,
    y_num_col_dims: int = 1,
    scale_x: float = 1,
    scale_y: Floats = (1,),
    scale_out: float = 1,
    force_fp32_output: bool = False,
) -> Value:
    if takes_codes := ops.is_byte(X.dtype):
        X, Y = onednn.real(X, scale_x), onednn.rounded_weights(Y, scale_y, -1)
    y = flattened_matmul(X, Y, x_num_col_dims=x_num_col_dims, y_num_col_dims=y_num_col_dims)
    return onednn.result(y, scale_out, force_fp32_output) if takes_codes else y


@maps("fc", "fc(Input, W, Bias)")
def fully_connected(
    Input: Value,
    W: Value,
    Bias: Value | None = None,
    *,
    in_num_col_dims: int = 1,
    activation_type: str = "",
    padding_weights: bool = False,
    fuse_activation: str = "",
    fuse_alpha: float = 0,
    fuse_beta: float = 0,
    fused_output_scale: float = 1,
    fused_reshape2_shape: Ints = (),
    Scale_in: float = 1,
    Scale_weights: Floats = (1,),
    Scale_out: float = 1,
    force_fp32_output: bool = False,
) -> Value:
    require(not padding_weights, "weights that were padded for MKL are not supported")
    if takes_codes := ops.is_byte(Input.dtype):
        Input, W = onednn.real(Input, Scale_in), onednn.rounded_weights(W, Scale_weights, -1)
    y = flattened_matmul(Input, W, x_num_col_dims=in_num_col_dims)
    y = activated(y + ops.reshape(Bias, [-1]) if Bias else y, activation_type)
    y = elementwise.scale(activated(y, fuse_activation, fuse_alpha, fuse_beta), scale=fused_output_scale)
    if takes_codes:
        y = onednn.result(y, Scale_out, force_fp32_output, activation_type == "relu")
    return shaping.reshape(y, shape=fused_reshape2_shape)[0] if fused_reshape2_shape else y


@maps("linear_v2", "linear_v2(input, weight, bias)", out="out")
def linear(input: Value, weight: Value, bias: Value, *, transpose_weight: bool = False) -> Value:
    return matmul(input, weight, trans_y=transpose_weight) + bias


@maps("addmm", "addmm(Input, X, Y)", Alpha="alpha", Beta="beta")
def addmm(Input: Value, X: Value, Y: Value, *, Alpha: float = 1, Beta: float = 1) -> Value:
    """As in BLAS, a term with the factor 0 is not read, so its NaNs and infinities do not count."""
    product = matmul(X, Y, alpha=Alpha)
    return (product if Alpha else ops.full_like(product, 0)) + (Input * Beta if Beta else 0)


@maps("dot", "dot(X, Y)")
def dot(X: Value, Y: Value) -> Value:
    return ops.reduce_sum(X * Y, -1)


@maps("einsum", "einsum(Operands)")
def einsum(Operands: Tensors, *, equation: str) -> Value:
    return ops.einsum(equation, *Operands)


@maps("mv", "mv(X, Vec)")
def matrix_times_vector(X: Value, Vec: Value) -> Value:
    return X @ Vec


@maps("bilinear_tensor_product", "bilinear(X, Y, Weight, Bias)")
def bilinear(X: Value, Y: Value, Weight: Value, Bias: Value | None = None) -> Value:
    y = ops.einsum("bi,oij,bj->bo", X, Weight, Y)
    return y + Bias if Bias else y


@maps("kron", "kron(X, Y)")
def kronecker(X: Value, Y: Value) -> Value:
    rank = max(X.rank, Y.rank)
    x, y = (ops.expand_dims(v, range(rank - v.rank)) for v in (X, Y))
    pairs = ops.expand_dims(x, range(1, 2 * rank, 2)) * ops.expand_dims(y, range(0, 2 * rank, 2))
    return ops.reshape(pairs, [m * n for m, n in zip(x.shape, y.shape)])


_FIRST_OF_THREE = 9  # in place of an axis


@maps("cross", "cross(X, Y)", dim="axis")
def cross(X: Value, Y: Value, *, dim: int = _FIRST_OF_THREE) -> Value:
    axis = X.shape.index(3) if dim == _FIRST_OF_THREE else dim
    x = ops.expect_equal(X, X.shape[axis], 3, "a cross product takes vectors of three")
    return ops.roll(x, [2], [axis]) * ops.roll(Y, [1], [axis]) - ops.roll(x, [1], [axis]) * ops.roll(
        Y, [2], [axis]
    )
