"""Arithmetic on axes and shapes, which every family of ops needs."""

from collections.abc import Iterable, Sequence
from typing import Any

from oarlock.ir import Expr, Shape, Size, require, sizes


def as_shape(shape: Iterable[Any]) -> Shape:
    """Sizes from outside, such as NumPy's integers, in their normal form."""
    given = tuple(shape)
    for size in given:
        require(isinstance(size, Expr) or int(size) == size, f"{size!r} is not a whole number")
    return tuple(size if isinstance(size, Expr) else int(size) for size in given)


def numbers(shape: Iterable[Size]) -> tuple[int, ...]:
    """The sizes of an op whose symbols have all been given values, as they have in a reference."""
    return tuple(map(sizes.as_int, shape))


def fixed(size: Size, what: str) -> int:
    """A size on which the structure of a graph depends."""
    require(isinstance(size, int), f"{what} must be known before the run")
    return sizes.as_int(size)


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: int | Iterable[int], rank: int) -> tuple[int, ...]:
    listed = [normalize_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])]
    require(len(set(listed)) == len(listed), f"axes {listed} name an axis twice")
    return tuple(listed)


def replaced(shape: Sequence[Any], axis: int, *items: Any) -> tuple[Any, ...]:
    """`shape` with `items` in place of its entry at `axis`."""
    return (*shape[:axis], *items, *shape[axis + 1 :])


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))
