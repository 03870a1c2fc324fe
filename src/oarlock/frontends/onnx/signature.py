"""A model's inputs. Of what the file declares, only dtypes, ranks and fixed sizes are taken on trust."""

import math
from collections.abc import Iterator

import onnx

from oarlock import ops
from oarlock.errors import ModelFileError, Unsupported
from oarlock.frontends import Lengths
from oarlock.frontends.mapping import MOST_AXES
from oarlock.frontends.onnx.tensors import dtype_of
from oarlock.ir import Graph, Size, Symbol, TensorType, Value, sizes


def declared_type(info: onnx.ValueInfoProto) -> TensorType:
    """Every open axis gets a symbol of its own: files give one name to sizes that differ."""
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise Unsupported(f"{info.name!r} is not a tensor (its type is {kind})")
    tensor = info.type.tensor_type
    return TensorType(dtype_of(tensor.elem_type), tuple(_axes(info.name, tensor.shape)))


def declare_input(info: onnx.ValueInfoProto, lengths: Lengths) -> Value:
    declared = declared_type(info)
    if not info.type.tensor_type.HasField("shape"):
        raise Unsupported(f"the input {info.name!r} has no rank", hint="declare its axes in the file")
    fixed = [n for n in declared.shape if isinstance(n, int)]
    if declared.rank > MOST_AXES or math.prod(fixed) >= sizes.LARGEST_SIZE:
        raise ModelFileError(f"the input {info.name!r} declares a shape that no memory can hold")
    axes = zip(declared.shape, lengths.get(info.name, [None] * declared.rank), strict=True)
    return ops.parameter(info.name, declared.dtype, [size if n is None else n for size, n in axes])


def _axes(name: str, shape: onnx.TensorShapeProto) -> Iterator[Size]:
    for axis, dim in enumerate(shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            yield dim.dim_value
        else:
            yield Symbol.declared(dim.dim_param if dim.dim_param.isidentifier() else f"{name}_{axis}")


def merge_namesakes(graph: Graph) -> Graph:
    """One symbol for the axes that the file names alike and that its ops also need to be equal."""
    declared = sizes.symbols_of(size for x in graph.inputs for size in x.shape)
    merged: dict[Symbol, Symbol] = {}

    def eldest(symbol: Symbol) -> Symbol:
        while symbol in merged:
            merged[symbol] = symbol = merged.get(merged[symbol], merged[symbol])
        return symbol

    while True:
        merged.clear()
        for guard in graph.guards:
            gap = guard.left - guard.right
            pair = sorted(sizes.symbols_of([gap]) & declared, key=lambda symbol: symbol.serial)
            match pair:
                case older, newer if (
                    guard.equal and older.name == newer.name and gap in (older - newer, newer - older)
                ):
                    older, newer = sorted(map(eldest, pair), key=lambda symbol: symbol.serial)
                    if older is not newer:
                        merged[newer] = older
        if not merged:
            return graph
        graph = graph.substitute({symbol: eldest(symbol) for symbol in merged})
