"""Quantises a model of the zoo with ONNX Runtime's tools, as its users do.

`python -m benchmarks.quantizing METHOD MODEL SOURCE TARGET` writes one file. The zoo runs it.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import version_converter
from onnxruntime import quantization

from benchmarks import text

_SEEDS = range(1, 5)  # the rows are timed with seed 0
_OPSET = 13  # the first with a scale for each channel


def samples(model: str) -> list[dict[str, np.ndarray]]:
    """Inputs of the kind that the model is timed on."""
    if model.endswith("det"):
        return [{"x": text.page_batch(1, 480, 640, seed)} for seed in _SEEDS]
    if model.endswith(("rec", "cls")):
        return [{"x": text.line_batch(6, 320 if model.endswith("rec") else 192, seed)[0]} for seed in _SEEDS]
    shape = {"unet": (1, 3, 256, 256), "dcgan": (8, 100, 1, 1)}.get(model, (1, 3, 224, 224))
    return [{"x": np.random.default_rng(seed).standard_normal(shape, np.float32)} for seed in _SEEDS]


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, model: str) -> None:
        self._left = iter(samples(model))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._left, None)


def static(model: str, source: Path, target: Path, form=quantization.QuantFormat.QDQ) -> None:
    """uint8 activations with ranges from a few samples, and int8 weights with a scale for each channel."""
    proto = onnx.load(source)
    if proto.opset_import[0].version < _OPSET:
        proto = version_converter.convert_version(proto, _OPSET)
    onnx.save(proto, target)
    quantization.quant_pre_process(target, target, skip_symbolic_shape=True)
    quantization.quantize_static(
        target,
        target,
        _Samples(model),
        form,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def operators(model: str, source: Path, target: Path) -> None:
    """The same numbers, in QLinearConv and its kin."""
    static(model, source, target, quantization.QuantFormat.QOperator)


def dynamic(model: str, source: Path, target: Path) -> None:
    quantization.quantize_dynamic(source, target, extra_options={"EnableSubgraph": True})


def four_bits(model: str, source: Path, target: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


if __name__ == "__main__":
    method, model, source, target = sys.argv[1:]
    globals()[method](model, Path(source), Path(target))
