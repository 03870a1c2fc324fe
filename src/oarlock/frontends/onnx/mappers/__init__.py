"""ONNX's ops in terms of ours, a file for each family. Importing a file registers its mappers."""

from oarlock.frontends.onnx.mappers import (  # noqa: F401
    attention,
    control,
    elementwise,
    features,
    gguf,
    indexing,
    layers,
    legacy,
    microsoft_blocked,
    microsoft_experts,
    microsoft_fused,
    microsoft_quantized,
    microsoft_tables,
    movement,
    optionals,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    search,
    sequences,
    signals,
    sources,
    training,
    windows,
)
from oarlock.frontends.onnx.registry import registry

__all__ = ["registry"]
