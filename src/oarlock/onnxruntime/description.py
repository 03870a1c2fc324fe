"""A model's inputs, outputs and metadata in the file's own words. Packages compute with the names of axes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from oarlock.driver import disk_cache
from oarlock.driver.sources import BytesSource, FileSource
from oarlock.frontends.in_memory import File
from oarlock.importing import importing
from oarlock.ir.signature import PLAIN
from oarlock.runtime.model import Model

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Description:
    """`lengths` gives numbers to put in place of some names of axes."""

    def __init__(self, source: FileSource | BytesSource, model: Model, lengths: Mapping[str, int]) -> None:
        declared = _declared(source)
        self.metadata = ModelMetadata(**declared["metadata"], custom_metadata_map=dict(model.metadata))
        self.inputs, self.initializers, self.outputs = (
            [NodeArg(*fields) for fields in declared[part]] for part in ("inputs", "initializers", "outputs")
        )
        names = {size for x in self.inputs for size in x.shape if isinstance(size, str)}
        inferred = {port.name: port.shape for port in model.outputs if port.form == PLAIN}
        for y in self.outputs:
            if y.name in inferred:
                y.shape[:] = _merged(y.shape, inferred[y.name], names)
        for x in (*self.inputs, *self.outputs):
            x.shape[:] = [lengths.get(size, size) if isinstance(size, str) else size for size in x.shape]


def _merged(
    declared: Sequence[int | str | None], inferred: Sequence[int | str], names: set[str]
) -> Sequence[int | str | None]:
    """For each axis, a number if one is known; else the file's name for it; else that of an input's axis."""
    declared = declared or [None] * len(inferred)
    if len(declared) != len(inferred):
        return declared
    return [
        ours if isinstance(ours, int) or (theirs is None and ours in names) else theirs
        for theirs, ours in zip(declared, inferred)
    ]


def _declared(source: FileSource | BytesSource) -> Any:
    """Through the cache, because importing `onnx` takes longer than a load from there."""

    def read() -> bytes:
        return json.dumps(_read(source.files.program)).encode()

    if source.is_secret:
        return json.loads(read())
    return json.loads(
        disk_cache.cached(disk_cache.key("description", source.digest, disk_cache.source_fingerprint()), read)
    )


def _read(file: File) -> dict[str, Any]:
    with importing:
        from oarlock.frontends.onnx import parse

    model = parse(file)
    graph = model.graph
    stored = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
    can_override = model.ir_version >= 4  # before that, a file had to list its weights as inputs
    return {
        "inputs": [_fields(x) for x in graph.input if x.name not in stored],
        "initializers": [_fields(x) for x in graph.input if x.name in stored and can_override],
        "outputs": [_fields(y) for y in graph.output],
        "metadata": dict(
            producer_name=_text(model.producer_name),
            graph_name=_text(graph.name),
            domain=_text(model.domain),
            description=_text(model.doc_string),
            graph_description=_text(graph.doc_string),
            version=model.model_version if model.HasField("model_version") else 2**63 - 1,
        ),
    }


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def _fields(info: onnx.ValueInfoProto) -> tuple[str, str, list[int | str | None]]:
    inner = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    shape = [
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else _text(axis.dim_param) or None
        for axis in inner.tensor_type.shape.dim
    ]
    return _text(info.name), _spelled(info.type), shape


def _spelled(type_: onnx.TypeProto) -> str:
    from onnx import TensorProto

    if type_.HasField("sequence_type"):
        return f"seq({_spelled(type_.sequence_type.elem_type)})"
    if type_.HasField("optional_type"):
        return f"optional({_spelled(type_.optional_type.elem_type)})"
    return f"tensor({TensorProto.DataType.Name(type_.tensor_type.elem_type).lower()})"
