"""Front ends: each turns one source of models into a graph, and its quirks end there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from oarlock.frontends.files import ModelBytes, ModelFiles, locate
from oarlock.importing import importing

if TYPE_CHECKING:
    import numpy as np

    from oarlock.ir import Graph

__all__ = ["OPEN", "Lengths", "ModelBytes", "ModelFiles", "locate", "read"]

#: For some inputs, the length of each axis that is to be fixed; None leaves an axis as the file has it.
Lengths: TypeAlias = Mapping[str, Sequence[int | None]]
#: As a length, it frees an axis that a Paddle program fixes.
OPEN = -1


def read(
    files: ModelFiles | ModelBytes,
    values: Mapping[str, np.ndarray] | None = None,
    lengths: Lengths | None = None,
) -> Graph:
    """The graph of a model, with the file's inputs and outputs in the file's order.

    `values` gives the contents of the inputs that an earlier attempt named in `NeedsValues`.
    Importers load on demand, because a start from the cache needs neither.
    """
    if files.format == "onnx":
        with importing:
            from oarlock.frontends import onnx

        return onnx.read(files.program, values, lengths)
    with importing:
        from oarlock.frontends import paddle

    return paddle.read(files, values, lengths)
