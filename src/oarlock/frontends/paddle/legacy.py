"""Read a legacy program: the protobuf in a `.pdmodel` or `__model__` file."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from oarlock.errors import ModelFileError, Unsupported
from oarlock.frontends.paddle.program import (
    Block,
    Operation,
    Program,
    Variable,
    check_nesting,
    dtype_of,
)
from oarlock.frontends.paddle.schema import ProgramDesc

_DENSE_TENSOR, _TENSOR_ARRAY = 7, 13
_PADDLE_3 = 3_000_000
_DAMAGED_HINT = "the file is cut off, damaged or of another kind; download or export it again"

# The field that holds an attribute's value, by the attribute's type code.
_VALUE_FIELDS = dict(
    enumerate(
        "i f s ints floats strings b bools block l blocks longs float64s var vars float64 "
        "scalar scalars".split()
    )
)
_SCALAR_FIELDS = {1: "b", 2: "i", 3: "r"}


def parse(data: bytes, name: str) -> Program:
    try:
        message = ProgramDesc.FromString(data)
    except DecodeError as error:
        raise ModelFileError("it is not a whole Paddle program", hint=_DAMAGED_HINT) from error
    if not (blocks := message.blocks):
        raise ModelFileError("it holds no Paddle program", hint=_DAMAGED_HINT)
    root = _block(dict(enumerate(blocks)), 0, depth=0)
    if message.version.number < _PADDLE_3:
        _open_backward_slices(root)
    ops = root.ops
    feeds, fetches = _by_column(ops, "feed"), _by_column(ops, "fetch")
    if not fetches:
        raise ModelFileError(
            "the program has no fetch op, and so no outputs",
            hint="save it with paddle.jit.save or paddle.static.save_inference_model",
        )
    declared = {var.name: var for var in blocks[0].vars}
    variables = [var for block in blocks for var in block.vars]
    parameters = {v.name: _variable(v) for v in variables if v.persistable and v.type.kind == _DENSE_TENSOR}
    fetched = [declared[op.reads[0]] for op in fetches]
    _merge_aliases(root, parameters)
    return Program(
        Block([op for op in ops if op.type not in ("feed", "fetch")]),
        inputs=[_variable(declared[op.writes[0]]) for op in feeds],
        outputs=[(var.name, op.reads[0]) for var, op in zip(fetched, fetches, strict=True)],
        parameters=list(parameters.values()),
        name=name,
        vectors=frozenset(var.name for var in variables if var.type.dense.tensor.dims == [1]),
        declared_outputs=[_variable(var) for var in fetched],
    )


def _open_backward_slices(root: Block) -> None:
    """To Paddle 2, a backward slice that ends at -1 runs through element 0. Paddle 3 follows Python."""
    for op in root.walk():
        if op.type in ("strided_slice", "set_value"):
            ends = op.attrs.get("ends", [])
            for i, (end, step) in enumerate(zip(ends, op.attrs.get("strides") or op.attrs.get("steps", []))):
                if end == -1 and step < 0:
                    ends[i] = -(2**31)


def _merge_aliases(root: Block, parameters: Collection[str]) -> None:
    """`share_data` gives a parameter a second name, and a write to either changes both."""
    aliases: dict[str, str] = {}
    for outer in root.ops:
        if outer.type == "share_data" and outer.reads[0] in parameters and outer.writes[0] not in parameters:
            aliases[outer.writes[0]] = outer.reads[0]
        for op in Block([outer]).walk() if aliases else ():
            for names in (*op.inputs.values(), *op.outputs.values()):
                assert isinstance(names, list)
                names[:] = [aliases.get(name, name) for name in names]


def _by_column(ops: Sequence[Operation], op_type: str) -> list[Operation]:
    return sorted((op for op in ops if op.type == op_type), key=lambda op: op.attrs.get("col", 0))


def _variable(var: Any) -> Variable:
    if var.type.kind != _DENSE_TENSOR:
        raise Unsupported(f"{var.name} is not a dense tensor", hint="stack or concatenate it in the model")
    tensor = var.type.dense.tensor
    return Variable(_text(var.name), dtype_of(tensor.dtype), tuple(tensor.dims))


def _block(unused: dict[int, Any], index: int, depth: int) -> Block:
    """Takes the block out of `unused`: blocks form a tree, which rules out cycles and blow-ups."""
    check_nesting(depth)
    if index not in unused:
        raise ModelFileError(f"block {index} is missing or belongs to two ops")
    block = unused.pop(index)
    arrays = [_text(var.name) for var in block.vars if var.type.kind == _TENSOR_ARRAY]
    creations = [Operation("pd_op.create_array", {}, {"0": [name]}) for name in arrays]
    return Block(creations + [_operation(op, unused, depth) for op in block.ops])


def _operation(op: Any, unused: dict[int, Any], depth: int) -> Operation:
    inputs, attrs, blocks = _slots(op.inputs), {}, []
    for attr in op.attrs:
        field = _VALUE_FIELDS[attr.type]
        value = getattr(attr, field)
        if field == "block":
            blocks.append(_block(unused, value, depth + 1))
        elif field in ("var", "vars"):  # an attribute computed at run time is one more input
            inputs[_text(attr.name)] = [value] if field == "var" else list(value)
        elif field == "scalar":
            attrs[_text(attr.name)] = _scalar(value)
        elif field == "scalars":
            attrs[_text(attr.name)] = [_scalar(item) for item in value]
        else:
            is_single = isinstance(value, (int, float, str, bytes))
            attrs[_text(attr.name)] = value if is_single else list(value)
    outputs = _slots(op.outputs)
    if op.type == "write_to_array":  # it changes its output in place
        inputs["Array"] = outputs["Out"]
    return Operation(_text(op.type), inputs, outputs, attrs, blocks)


def _slots(slots: Any) -> dict[str, list[str]]:
    return {_text(s.name): [_text(name) for name in s.variables] for s in slots if s.variables}


def _scalar(scalar: Any) -> Any:
    if scalar.type not in _SCALAR_FIELDS:
        raise Unsupported("complex numbers are not supported")
    return getattr(scalar, _SCALAR_FIELDS[scalar.type])


def _text(name: str | bytes) -> str:
    """Protobuf hands over bytes where a proto2 string is not UTF-8."""
    if isinstance(name, bytes):
        raise ModelFileError(f"the name {name[:40]!r} is not text", hint=_DAMAGED_HINT)
    return name
