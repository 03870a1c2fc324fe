"""The type of a tensor, and the arithmetic of its indices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from oarlock.ir.dtypes import SHORT_NAMES, DType
from oarlock.ir.sizes import Shape, Size, Symbol, product, substitute, total


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    def with_shape(self, shape: Sequence[Size]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def substitute(self, sizes: Mapping[Symbol, Size]) -> TensorType:
        return self.with_shape([substitute(size, sizes) for size in self.shape])

    def __repr__(self) -> str:
        return f"{SHORT_NAMES[self.dtype]}[{', '.join(map(str, self.shape))}]"


def row_major_strides(shape: Sequence[Size]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The position of `index` in row-major order."""
    return total(i * stride for i, stride in zip(index, row_major_strides(shape), strict=True))


def unravel(position: Size, shape: Sequence[Size]) -> Shape:
    """The index at `position` in row-major order: the inverse of `ravel`."""
    digits: list[Size] = []
    for size in reversed(shape[1:]):
        higher = position // size if size != 0 else 0
        digits.append(position - higher * size)
        position = higher
    return (position, *reversed(digits))[: len(shape)]
