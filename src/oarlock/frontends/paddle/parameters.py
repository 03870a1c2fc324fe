"""Read a program's parameters, from one combined file or from a file each."""

from __future__ import annotations

import math
import struct
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from oarlock.errors import ModelFileError
from oarlock.frontends.files import read_bytes
from oarlock.frontends.paddle.program import Variable, dtype_of
from oarlock.frontends.paddle.schema import TensorDesc

_MISMATCH_HINT = "the program and the parameters must come from the same export"


def read_parameters(
    declared: Sequence[Variable], source: Path | None, written: Collection[str]
) -> dict[str, np.ndarray]:
    """Those that the program has `written` may have any shape: it declares that of their last write."""
    if not declared:
        return {}
    if source is None:
        raise ModelFileError(
            f"the .pdiparams file with its {len(declared)} parameters is missing",
            hint="put it beside the program, under the same name",
        )
    if not source.is_dir():
        return _read_file(source, sorted(declared, key=lambda variable: variable.name), written)
    weights: dict[str, np.ndarray] = {}
    for variable in declared:
        name = Path(variable.name)
        if name.anchor or ".." in name.parts:
            raise ModelFileError(f"the parameter name {variable.name!r} leads out of its folder")
        if not (source / name).is_file():
            raise ModelFileError(f"{source} has neither __params__ nor a file for {variable.name}")
        weights |= _read_file(source / name, [variable], written)
    return weights


def _read_file(path: Path, variables: Sequence[Variable], written: Collection[str]) -> dict[str, np.ndarray]:
    """A file is records back to back with no names, so the program says which is which."""
    records = _Records(path)
    weights = {variable.name: records.next(variable, variable.name in written) for variable in variables}
    if records.rest:
        raise ModelFileError(
            f"{path} has {len(records.rest)} bytes left after the program's {len(variables)} parameters",
            hint=_MISMATCH_HINT,
        )
    return weights


class _Records:
    """A record is: version 0, level-of-detail tables, version 0, a TensorDesc, the elements."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rest = memoryview(read_bytes(path))
        if self.rest[0] == 0x80:
            raise ModelFileError(
                f"{path} is a pickle, such as a training checkpoint, and not inference parameters",
                hint="export the model with paddle.jit.save",
            )

    def next(self, variable: Variable, any_shape: bool) -> np.ndarray:
        try:
            dtype, shape = self._header()
            fits = len(shape) == len(variable.shape) and all(
                found == size or (size < 0 <= found)
                for found, size in zip(shape, variable.shape, strict=True)
            )
            # Paddle 2.5 began to save as 0-d what older programs declare as [1].
            fits |= {shape, variable.shape} == {(), (1,)}
            if dtype != variable.dtype or not (fits or any_shape):
                raise ModelFileError(
                    f"{self.path} holds {dtype}{list(shape[:40])} where the program declares "
                    f"{variable.name} as {variable.dtype}{list(variable.shape)}",
                    hint=_MISMATCH_HINT,
                )
            elements = self._take(math.prod(shape) * dtype.itemsize)
        except EOFError:
            raise ModelFileError(
                f"{self.path} is cut off: it ends before the parameter {variable.name} does",
                hint=f"download it again; {_MISMATCH_HINT}",
            ) from None
        except DecodeError as error:
            raise ModelFileError(
                f"{self.path} is damaged, or no Paddle parameter file: "
                f"the record of {variable.name} has a bad header"
            ) from error
        return np.frombuffer(elements, dtype).reshape(shape).copy()  # records are not aligned

    def _header(self) -> tuple[np.dtype, tuple[int, ...]]:
        version, levels = self._unpack("<IQ")
        if version != 0 or levels > 8:
            raise DecodeError
        for _ in range(levels):
            self._take(*self._unpack("<Q"))
        version, length = self._unpack("<II")
        if version != 0 or length > 1024:
            raise DecodeError
        description = TensorDesc.FromString(bytes(self._take(length)))
        if min(description.dims, default=0) < 0:
            raise DecodeError
        return dtype_of(description.dtype), tuple(description.dims)

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, count: int) -> memoryview:
        if count > len(self.rest):
            raise EOFError
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken
