"""Paddle's ops in terms of ours, a file for each family. Importing this package registers them all."""

from oarlock.frontends.paddle.mappers import (  # noqa: F401
    boxes,
    convolution,
    creation,
    detection,
    elementwise,
    gradients,
    images,
    indexing,
    interpolation,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reduction,
    sampling,
    shaping,
    signals,
    solvers,
    tensor_arrays,
)
