"""Matrix products, under their many names."""

from oarlock import ops
from oarlock.frontends.paddle.arguments import Tensors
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
def matmul(X: Value, Y: Value, *, trans_x: bool = False, trans_y: bool = False, alpha: float = 1) -> Value:
    product = ops.transposed_if(trans_x, X) @ ops.transposed_if(trans_y, Y)
    return product if alpha == 1 else product * alpha


maps("mul", "matmul_with_flatten(x, y)", x="X", y="Y")(flattened_matmul)


@maps("fc", "fc(Input, W, Bias)")
def fully_connected(
    Input: Value,
    W: Value,
    Bias: Value | None = None,
    *,
    in_num_col_dims: int = 1,
    activation_type: str = "",
    padding_weights: bool = False,
) -> Value:
    require(not padding_weights, "weights that were padded for MKL are not supported")
    y = flattened_matmul(Input, W, x_num_col_dims=in_num_col_dims)
    return activated(y + ops.reshape(Bias, [-1]) if Bias else y, activation_type)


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
