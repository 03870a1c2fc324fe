"""DequantizePacked: weights in the block formats of GGUF files."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from oarlock import ops
from oarlock.frontends.onnx.registry import Ints, choose, maps
from oarlock.ir import F16, F32, I32, DType, Value, require, sizes

#: What the sixteen codes of a format mean, where that is not their number.
_NONLINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_E2M1_DOUBLED = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
#: Half of what each byte means as a scale, to make up for that doubling.
_E8M0_HALVED = [2.0 ** (byte - 128) for byte in range(256)]
_E4M3_HALVED = [
    (8 * (byte % 128 > 7) + byte % 8) * 2.0 ** (max(byte % 128 // 8, 1) - 11) for byte in range(256)
]
_E4M3_HALVED[127] = 0  # which stands for NaN


@dataclass
class _Blocks:
    """Reads the fields of all blocks, one after the other. Each comes as [blocks, numbers]."""

    bytes: Value
    offset: int = 0

    def codes(self, size_bytes: int, bits: int = 8, run: int = 1) -> Value:
        """Each `run` of bytes holds its first codes in the lowest bits of those, its next above them."""
        self.offset += size_bytes
        field = ops.cast(ops.narrow(self.bytes, 1, self.offset - size_bytes, size_bytes), I32)
        runs = ops.reshape(field, [field.shape[0], size_bytes // run, 1, run])
        return ops.flatten(runs >> ops.constant(np.arange(0, 8, bits)[:, None], I32) & 2**bits - 1, 1)

    def signed(self, size_bytes: int) -> Value:
        return (self.codes(size_bytes) ^ 128) - 128

    def scale(self, dtype: DType = F16) -> Value:
        shifted = self.codes(dtype.itemsize) << ops.constant(range(0, 8 * dtype.itemsize, 8), I32)
        word = ops.cast(ops.reduce_sum(shifted, 1, keepdims=True), f"u{dtype.itemsize}")
        return ops.cast(ops.bitcast(word, dtype), F32)

    def trits(self, size_bytes: int, count: int) -> Value:
        """A byte is a fraction whose leading digits in base 3 are codes."""
        powers = ops.constant(3 ** np.arange(count)[:, None], I32)
        return ops.flatten((ops.expand_dims(self.codes(size_bytes), 1) * powers & 255) * 3 >> 8, 1)


def _meaning(table: Sequence[float], codes: Value) -> Value:
    return ops.take(ops.constant(table, F32), codes)


def _scaled(scales: Value, codes: Value, offsets: Value | None = None) -> Value:
    """Each of a block's scales and offsets serves an equal share of its codes."""
    blocks, shares = map(sizes.as_int, scales.shape)
    y = ops.reshape(ops.cast(codes, F32), [blocks, shares, codes.shape[1] // shares]) * ops.expand_dims(
        scales, 2
    )
    return ops.flatten(y + ops.expand_dims(offsets, 2) if offsets else y, 1)


def _five_bits(b: _Blocks) -> Value:
    return b.codes(4, 1) << 4 | b.codes(16, 4, 16)


def _affine(b: _Blocks, codes: Callable[[_Blocks], Value]) -> Value:
    d, m = b.scale(), b.scale()
    return _scaled(d, codes(b), m)


def _q8_1(b: _Blocks) -> Value:
    d, _ = b.scale(), b.scale()
    return _scaled(d, b.signed(32))


def _q2_k(b: _Blocks) -> Value:
    pairs, codes, d, m = b.codes(16), b.codes(64, 2, 32), b.scale(), b.scale()
    return _scaled(_scaled(d, pairs & 15), codes, -_scaled(m, pairs >> 4))


def _q3_k(b: _Blocks) -> Value:
    codes = b.codes(32, 1, 32) << 2 | b.codes(64, 2, 32)
    scales = b.codes(8, 4, 8) | b.codes(4, 2, 4) << 4
    return _scaled(_scaled(b.scale(), scales - 32), codes - 4)


def _k_affine(b: _Blocks, has_fifth_bit: bool) -> Value:
    """Eight scales and eight offsets of 6 bits. The last four of each are split over two bytes."""
    d, m, first_scales, first_offsets, rest = b.scale(), b.scale(), b.codes(4), b.codes(4), b.codes(4)
    scales = ops.concat([first_scales & 63, first_scales >> 6 << 4 | rest & 15], 1)
    offsets = ops.concat([first_offsets & 63, first_offsets >> 6 << 4 | rest >> 4], 1)
    codes = b.codes(32, 1, 32) << 4 | b.codes(128, 4, 32) if has_fifth_bit else b.codes(128, 4, 32)
    return _scaled(_scaled(d, scales), codes, -_scaled(m, offsets))


def _q6_k(b: _Blocks) -> Value:
    codes, scales = b.codes(128, 4, 64) | b.codes(64, 2, 32) << 4, b.signed(16)
    return _scaled(_scaled(b.scale(), scales), codes - 32)


def _iq4_xs(b: _Blocks) -> Value:
    scales = _scaled(b.scale(), (b.codes(2, 2) << 4 | b.codes(4, 4)) - 32)
    return _scaled(scales, _meaning(_NONLINEAR, b.codes(128, 4, 16)))


def _ternary(b: _Blocks, codes: Value) -> Value:
    return _scaled(b.scale(), codes - 1)


#: The elements and the bytes of a block, and how to read it.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "q1_0": (128, 18, lambda b: _scaled(b.scale(), b.codes(16, 1) * 2 - 1)),
    "q2_0": (64, 18, lambda b: _scaled(b.scale(), b.codes(16, 2) - 1)),
    "q4_0": (32, 18, lambda b: _scaled(b.scale(), b.codes(16, 4, 16) - 8)),
    "q4_1": (32, 20, lambda b: _affine(b, lambda b: b.codes(16, 4, 16))),
    "q5_0": (32, 22, lambda b: _scaled(b.scale(), _five_bits(b) - 16)),
    "q5_1": (32, 24, lambda b: _affine(b, _five_bits)),
    "q8_0": (32, 34, lambda b: _scaled(b.scale(), b.signed(32))),
    "q8_1": (32, 36, _q8_1),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _k_affine(b, has_fifth_bit=False)),
    "q5_k": (256, 176, lambda b: _k_affine(b, has_fifth_bit=True)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _scaled(b.scale(F32), b.signed(256))),
    "iq4_nl": (32, 18, lambda b: _scaled(b.scale(), _meaning(_NONLINEAR, b.codes(16, 4, 16)))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, lambda b: _ternary(b, ops.concat([b.trits(32, 5), b.trits(16, 5), b.trits(4, 4)], 1))),
    "tq2_0": (256, 66, lambda b: _ternary(b, b.codes(64, 2, 32))),
    "mxfp4": (
        32,
        17,
        lambda b: _scaled(_meaning(_E8M0_HALVED, b.codes(1)), _meaning(_E2M1_DOUBLED, b.codes(16, 4, 16))),
    ),
    "nvfp4": (
        64,
        36,
        lambda b: _scaled(_meaning(_E4M3_HALVED, b.codes(4)), _meaning(_E2M1_DOUBLED, b.codes(32, 4, 8))),
    ),
}
FORMATS = {f"gguf:{name}": layout for name, layout in _FORMATS.items()}


@maps("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: Ints, output_dtype: DType = F32) -> Value:
    count, size_bytes, read = choose("format", format, FORMATS)
    require(x.dtype == np.uint8 and shape[-1] % count == 0, f"{x.type} holds no {format} rows of {shape[-1]}")
    blocks = _Blocks(ops.reshape(x, [math.prod(shape) // count, size_bytes]))
    return ops.cast(ops.reshape(read(blocks), shape), output_dtype)
