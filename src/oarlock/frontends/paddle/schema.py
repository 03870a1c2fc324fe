"""The part of Paddle's `framework.proto` that inference needs, as protobuf message classes."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

# message: {field number: "type name"}, where a star marks a repeated field. Enums are plain
# integers, so that a code from a newer Paddle is seen and not dropped.
_MESSAGES = {
    "Program": {1: "Block* blocks", 4: "Version version"},
    "Version": {1: "int64 number"},
    "Block": {1: "int32 idx", 2: "int32 parent_idx", 3: "Var* vars", 4: "Op* ops"},
    "Op": {1: "Slot* inputs", 2: "Slot* outputs", 3: "string type", 4: "Attr* attrs"},
    "Slot": {1: "string name", 2: "string* variables"},
    "Attr": {
        1: "string name",
        2: "int32 type",
        3: "int32 i",
        4: "float f",
        5: "string s",
        6: "int32* ints",
        7: "float* floats",
        8: "string* strings",
        10: "bool b",
        11: "bool* bools",
        12: "int32 block",
        13: "int64 l",
        14: "int32* blocks",
        15: "int64* longs",
        16: "double* float64s",
        17: "string var",
        18: "string* vars",
        19: "double float64",
        20: "Scalar scalar",
        21: "Scalar* scalars",
    },
    "Scalar": {1: "int32 type", 2: "bool b", 3: "int64 i", 4: "double r"},
    "Var": {1: "string name", 2: "VarType type", 3: "bool persistable"},
    "VarType": {1: "int32 kind", 3: "DenseTensor dense"},
    "DenseTensor": {1: "Tensor tensor"},
    "Tensor": {1: "int32 dtype", 2: "int64* dims"},
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            kind, field_name = declaration.replace("*", "").split()
            field = message.field.add(name=field_name, number=number)
            field.label = _Field.LABEL_REPEATED if "*" in declaration else _Field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _message_classes()
ProgramDesc = _CLASSES["Program"]
TensorDesc = _CLASSES["Tensor"]
