"""A model's inputs and outputs, and what it takes for an array to fit one."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from oarlock.errors import InputError
from oarlock.ir import BF16, BOOL, Array, DType, Shape, Symbol, fits, is_float, is_integer
from oarlock.ir.signature import PLAIN, Form
from oarlock.ir.sizes import substitute
from oarlock.runtime.dlpack import from_dlpack

Shapes: TypeAlias = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Port:
    """An input or output. A size that is known only at run time is a string: its name or its formula."""

    name: str
    shape: tuple[int | str, ...]
    dtype: DType
    form: Form = PLAIN

    @classmethod
    def of(cls, name: str, shape: Shape, dtype: DType, form: Form = PLAIN) -> Port:
        return cls(name, tuple(size if isinstance(size, int) else str(size) for size in shape), dtype, form)

    def __str__(self) -> str:
        sizes = ", ".join(map(str, self.shape)) if self.form.has_rank else "..."
        wrappers = "optional " * self.form.is_optional + "sequence of " * self.form.is_sequence
        return f"{self.name}: {wrappers}{self.dtype.name}[{sizes}]"

    def accept(self, given: Any) -> Array:
        """`given` as an array of this port's dtype, in the same memory unless its bytes must be swapped."""
        array = self._as_array(given)
        if array.dtype == self.dtype:
            return array
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        if self.dtype == BF16 and array.dtype == np.uint16:
            return array.view(BF16)
        if array.dtype != self.dtype:
            hint = f"convert it with .astype({self.dtype.name!r})"
            raise InputError(f"input {self.name!r} must be {self.dtype.name}, not {array.dtype.name}", hint)
        return array

    def _as_array(self, given: Any) -> Array:
        try:
            if isinstance(given, np.ndarray | np.generic):
                return np.asarray(given)
            if isinstance(given, bool | int | float | list | tuple):  # Python's numbers have no width
                return self._converted(given)
            return from_dlpack(given) if hasattr(given, "__dlpack__") else np.asarray(given)
        except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            message = f"input {self.name!r}, a {type(given).__name__}, cannot be read as an array: {error}"
            raise InputError(message) from error

    def _converted(self, given: Any) -> Array:
        numbers = np.asarray(given)
        if numbers.size and not _is_castable(numbers.dtype, self.dtype):
            return numbers
        if not fits(numbers, self.dtype):
            raise InputError(
                f"input {self.name!r} is {self.dtype.name}, which cannot hold {reprlib.repr(given)}"
            )
        return numbers.astype(self.dtype, copy=False)


def _is_castable(given: DType, wanted: DType) -> bool:
    """Bools may become integers, and integers floats, but not the other way."""
    return given == BOOL or (is_integer(given) and wanted != BOOL) or (is_float(given) and is_float(wanted))


def bind_sizes(names: Sequence[str], declared: Sequence[Shape], shapes: Shapes) -> dict[Symbol, int]:
    """The value that the inputs' shapes give to each declared symbol. A formula may use earlier symbols."""
    sizes: dict[Symbol, Any] = {}
    for name, wanted, shape in zip(names, declared, shapes, strict=True):
        problem = f"input {name!r} must have shape {list(wanted)}, not {list(shape)}"
        if len(shape) != len(wanted):
            raise InputError(f"{problem}: its rank is {len(shape)} instead of {len(wanted)}")
        for axis, (size, length) in enumerate(zip(wanted, shape, strict=True)):
            if isinstance(size, Symbol) and length < size.interval[0]:
                raise InputError(f"{problem}: axis {axis} must be at least {size.interval[0]}")
            if isinstance(size, Symbol):
                sizes.setdefault(size, length)
            if length != (expected := substitute(size, sizes)):
                reason = f", as {size} is elsewhere" if isinstance(size, Symbol) else ""
                raise InputError(f"{problem}: axis {axis} must be {expected}{reason}")
    return sizes
