"""`assert` ops. A graph keeps only what its outputs need, so the outputs are made to need the assertions.

Each condition has a variable that says whether it has held so far, which branches and loops carry like any
other. The outputs check those variables at the end of the run.
"""

from collections.abc import Mapping

from oarlock import ops
from oarlock.frontends.paddle.program import Block, Operation
from oarlock.ir import I64, Value

ASSERT_OPS = ("assert", "pd_op.assert")


def condition_of(op: Operation) -> str:
    return (op.inputs.get("Cond") or op.inputs["0"])[0]


def variable_of(op: Operation) -> str:
    return f"the assert on {condition_of(op)}"


def initial(block: Block) -> dict[str, Value]:
    return {variable_of(op): ops.constant(True) for op in block.walk() if op.type in ASSERT_OPS}


def checked(outputs: list[Value], held: Mapping[str, Value]) -> list[Value]:
    """The outputs, in a graph that refuses to give them unless every assertion has held."""
    for name, flag in held.items():
        (number,) = ops.sizes_of(ops.cast(flag, I64))
        outputs = [ops.expect_equal(y, number, 1, f"{name} in the model has failed") for y in outputs]
    return outputs
