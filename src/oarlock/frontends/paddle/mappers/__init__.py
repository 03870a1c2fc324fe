"""Paddle's ops in terms of ours, a file for each family. Importing this package registers them all."""

from oarlock.frontends.paddle.mappers import (  # noqa: F401
    convolution,
    creation,
    elementwise,
    indexing,
    interpolation,
    normalization,
    pooling,
    products,
    recurrent,
    reduction,
    shaping,
    tensor_arrays,
)
