"""A model's inputs. Of what the file declares, only dtypes, ranks and fixed sizes are taken on trust."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import onnx

from oarlock import ops
from oarlock.errors import ModelFileError, Unsupported
from oarlock.frontends import Lengths, ranks
from oarlock.frontends.lists import Packed, TensorList
from oarlock.frontends.mapping import MOST_AXES
from oarlock.frontends.onnx.tensors import dtype_of
from oarlock.ir import F32, I64, Array, Graph, Size, Symbol, TensorType, Value, sizes
from oarlock.ir.signature import ABSENT, Declared, Form, ranks_name, table_name


def declared(info: onnx.ValueInfoProto) -> Declared:
    """Every open axis gets a symbol of its own: files give one name to sizes that differ."""
    inner = info.type
    if is_optional := inner.HasField("optional_type"):
        inner = inner.optional_type.elem_type
    if is_sequence := inner.HasField("sequence_type"):
        inner = inner.sequence_type.elem_type
    if (kind := inner.WhichOneof("value")) != "tensor_type":
        raise Unsupported(f"{info.name!r} is neither a tensor nor a sequence of tensors (it has a {kind})")
    tensor = inner.tensor_type
    type_ = TensorType(dtype_of(tensor.elem_type), tuple(_axes(info.name, tensor.shape)))
    return Declared(type_, Form(tensor.HasField("shape"), is_sequence, is_optional))


def declared_constant(info: onnx.ValueInfoProto, rank: int) -> Declared:
    """An input whose initializer has this rank."""
    x = declared(info)
    return x if x.form.has_rank else Declared(x.type.with_shape(_open_axes(info.name, rank)))


def declared_output(info: onnx.ValueInfoProto, result: Any = None) -> Declared:
    """A file need not declare an output's type. Then its `result`, if that is known yet, says what it is."""
    if info.type.WhichOneof("value"):
        return declared(info)
    cases = list(ranks.leaves(result))
    dtypes = (y.dtype if isinstance(y, Value) else y.dtype_of_items for y in cases if y is not None)
    is_sequence = any(isinstance(y, TensorList) for y in cases)
    return Declared(TensorType(next(filter(None, dtypes), F32), ()), Form(False, is_sequence))


def declare_input(
    name: str, x: Declared, values: Mapping[str, Array], lengths: Lengths
) -> tuple[Value | TensorList | None, dict[str, Value]]:
    """What the model's nodes see of an input, and the inputs of the graph that it is made of."""
    shape, spare_axes = x.type.shape, 0
    if (given := values.get(ranks_name(name))) is not None:
        if ABSENT in given:
            return None, {}
        shape, spare_axes = (
            _open_axes(name, max(given, default=0)),
            int(given[-1] - given[0] if given.size else 0),
        )
    if len(shape) > MOST_AXES or math.prod(n for n in shape if isinstance(n, int)) >= sizes.LARGEST_SIZE:
        raise ModelFileError(f"the input {name!r} has a shape that no memory can hold")

    def parameter(name: str, type_: TensorType) -> Value:
        axes = zip(type_.shape, lengths.get(name, [None] * type_.rank), strict=True)
        return ops.parameter(name, type_.dtype, [size if n is None else n for size, n in axes])

    if not x.form.is_sequence:
        tensor = parameter(name, x.type.with_shape(shape))
        return tensor, {name: tensor}
    elements = parameter(name, x.type.with_shape([Symbol.declared(f"{name}_elements")]))
    table = parameter(table_name(name), TensorType(I64, (Symbol.declared(f"{name}_length"), 1 + len(shape))))
    packed = Packed(elements, table, tuple(n if isinstance(n, int) else None for n in shape), spare_axes)
    has_no_rank = given is not None and not given.size
    return TensorList(packed=None if has_no_rank else packed), {name: elements, table_name(name): table}


def _open_axes(name: str, rank: int) -> tuple[Size, ...]:
    return tuple(Symbol.declared(f"{name}_{axis}") for axis in range(rank))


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
