"""Read a PIR program: the JSON that Paddle 3 saves."""

from __future__ import annotations

import json
from typing import Any

from oarlock.errors import ModelFileError, Unsupported
from oarlock.frontends.paddle.program import (
    PIR_PREFIX,
    Block,
    Operation,
    Program,
    Variable,
    check_nesting,
    dtype_of,
)

_DIALECTS = {"0": "builtin.", "1": PIR_PREFIX, "2": "cf.", "3": "custom_op.", "4": "pd_dist."}
_ELEMENTS = {
    "0.t_bool": "bool",
    "0.t_ui8": "uint8",
    "0.t_i8": "int8",
    "0.t_i16": "int16",
    "0.t_i32": "int32",
    "0.t_i64": "int64",
    "0.t_index": "int64",
    "0.t_f16": "float16",
    "0.t_bf16": "bfloat16",
    "0.t_f32": "float32",
    "0.t_f64": "float64",
    "0.t_c64": "complex64",
    "0.t_c128": "complex128",
}
_OMITTED = 0  # the id of an optional operand that is left out

# An op whose name ends in an underscore overwrites its first operand with its first result, except for
# these, which have {result: the operand that it overwrites}.
_OVERWRITTEN: dict[str, dict[int, str]] = {
    "assign_out_": {0: "1"},
    "batch_norm_": {1: "1", 2: "2"},
    "sync_batch_norm_": {1: "1", 2: "2"},
    "rnn_": {},
}
# The ops that store their operand in a variable, and the attribute that names it.
_STORES = {"builtin.set_parameter": "parameter_name", "builtin.shadow_output": "output_name"}


def parse(data: bytes, name: str) -> Program:
    try:
        document = json.loads(data)
    except RecursionError:
        raise ModelFileError("its JSON is nested too deep to be a program") from None
    except ValueError as error:
        raise ModelFileError(
            f"it is not whole JSON ({error})",
            hint="the file is cut off or damaged; download or export it again",
        ) from error
    if not isinstance(document, dict) or document.get("base_code", {}).get("magic") != "pir":
        raise ModelFileError(
            "it is JSON, but not a Paddle program", hint="name the .json beside the .pdiparams"
        )
    reader = _Reader()
    block = reader.block(document["program"]["regions"][0], depth=0)
    if not reader.outputs:
        raise ModelFileError("the program has no fetch op, and so no outputs")
    fetched = [reader.outputs[column] for column in sorted(reader.outputs)]
    outputs = [(declared.name, variable) for declared, variable in fetched]
    parameters = list(reader.parameters.values())
    return Program(block, reader.inputs, outputs, parameters, name, [declared for declared, _ in fetched])


class _Reader:
    """Collects the interface while it reads blocks. A value is named `%id` unless it has a name."""

    def __init__(self) -> None:
        self.inputs: list[Variable] = []
        self.parameters: dict[str, Variable] = {}
        self.outputs: dict[int, tuple[Variable, str]] = {}
        self.names: dict[int, str] = {}

    def block(self, region: Any, depth: int) -> Block:
        check_nesting(depth)
        if not region["blocks"]:
            return Block([])
        block = region["blocks"][0]
        ops: list[Operation] = []
        results: list[str] = []
        for entry in block["ops"]:
            if entry["#"] == "p":
                parameter = self.declare(entry["A"][3], entry["O"])
                if entry.get("OA", [True])[0]:  # persistable
                    self.parameters[parameter.name] = parameter
                else:  # scratch space, such as a recurrent layer's dropout state
                    ops.append(Operation("pd_op.empty", {}, {"0": [parameter.name]}, {"shape": [0]}))
                continue
            op = self.operation(entry, depth)
            if op.type in ("pd_op.data", "pd_op.feed"):
                self.inputs.append(self.declare(op.attrs["name"], entry["O"][0]))
            elif op.type == "pd_op.fetch":
                self.outputs[int(op.attrs["col"])] = (
                    self.declare(op.attrs["name"], entry["O"][0]),
                    op.reads[0],
                )
            elif op.type == "cf.yield":
                results = op.reads
            elif op.type in _STORES and (name := op.attrs[_STORES[op.type]]) in self.parameters:
                ops.append(Operation("pd_op.assign", op.inputs, {"0": [name]}))
            else:
                ops.append(op)
        return Block(ops, [f"%{argument['#']}" for argument in block["args"]], results)

    def operation(self, entry: Any, depth: int) -> Operation:
        dialect, _, name = entry["#"].partition(".")
        inputs = self.slots(entry.get("I", ()))
        if name.endswith("_"):
            for result, slot in _OVERWRITTEN.get(name, {0: "0"}).items():
                self.names[entry["O"][result]["%"]] = inputs[slot][0]
        return Operation(
            _DIALECTS.get(dialect, f"{dialect}.") + name,
            inputs,
            self.slots(entry.get("O", ())),
            {str(attr["N"]): _attribute(attr["AT"]) for attr in entry.get("A", ())},
            [self.block(region, depth + 1) for region in entry.get("regions", ())],
        )

    def slots(self, values: Any) -> dict[str, list[str]]:
        ids = [value["%"] for value in values]
        return {str(i): [self.names.get(id, f"%{id}")] for i, id in enumerate(ids) if id != _OMITTED}

    def declare(self, name: Any, result: Any) -> Variable:
        if result["TT"]["#"] != "0.t_dtensor":
            raise Unsupported(f"{name} is not a dense tensor")
        element, dims = result["TT"]["D"][:2]
        self.names[result["%"]] = str(name)
        dtype = dtype_of(_ELEMENTS.get(element["#"], element["#"]))
        return Variable(str(name), dtype, tuple(int(size) for size in dims))


def _attribute(tagged: Any) -> Any:
    kind, value = tagged["#"], tagged.get("D")
    if "VD" in tagged:  # "INF", "-INF" or "NaN", which JSON has no numbers for
        return float(tagged["VD"])
    if kind == "0.a_array":
        return [_attribute(item) for item in value]
    if kind == "1.a_scalar":
        return value[1]
    if kind == "1.a_dtype" and value.startswith("Undefined"):
        return None
    return value
