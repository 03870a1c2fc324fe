"""Which variables a program reads and changes, and so which of them it carries from one run to the next."""

from __future__ import annotations

from collections.abc import Collection

from oarlock.frontends.paddle import assertions
from oarlock.frontends.paddle.mappers.normalization import has_fixed_statistics
from oarlock.frontends.paddle.program import Block, Operation, Program
from oarlock.frontends.paddle.registry import OPS, listed_name, spelling_of

# The slots of batch_norm's running statistics, which it both reads and writes.
_STATISTICS = ("Mean", "Variance", "MeanOut", "VarianceOut", "1", "2")


def reads(block: Block) -> list[str]:
    """Legacy control ops list all that their blocks touch, which says nothing about what is needed."""
    listing = ("X", "Input")
    names = list(block.results)
    for op in block.ops:
        names += [n for slot in op.inputs if not (op.blocks and slot in listing) for n in op.inputs[slot]]
        names += [name for inner in op.blocks for name in reads(inner)]
    return names


def read_before_written(block: Block) -> set[str]:
    needed = set(block.results)
    for op in reversed(block.ops):
        needed.difference_update(() if op.blocks else _changes(op))
        needed.update(reads(Block([op])))
    return needed


def changed(block: Block) -> list[str]:
    """The variables that may hold something else after the block."""
    return list(dict.fromkeys(name for op in block.walk() for name in _changes(op)))


def state_of(program: Program, parameters: Collection[str]) -> list[str]:
    """The parameters that a run may change in a way that the next one can tell.

    That goes by the text of the program alone, so that it is the same for every variant of a model.
    """
    block = Block(program.block.ops, results=[variable for _, variable in program.outputs])
    observed = set(block.results)
    for op in block.walk():
        is_training = _is_batch_norm(op) and not _is_frozen(op)  # it reads its statistics only to update them
        slots = (slot for slot in op.inputs if not (is_training and slot in _STATISTICS))
        observed.update(reads(Block([op])) if op.blocks else (n for slot in slots for n in op.inputs[slot]))
    observed &= read_before_written(block)
    return [name for name in changed(block) if name in parameters and name in observed]


def _changes(op: Operation) -> list[str]:
    """Files also list, as outputs, statistics that only training would change."""
    if op.blocks:
        return op.writes if op.blocks[0].results else []  # a legacy one only repeats what its block writes
    if op.type in assertions.ASSERT_OPS:
        return [assertions.variable_of(op)]
    if not OPS.has(listed_name(op.type)):
        return op.writes
    names = [name for slot in spelling_of(op.type).outputs for name in op.outputs.get(slot, ())]
    passes_through = _is_frozen(op) or op.type in ("share_data", "pd_op.share_data_")
    return [name for name in names if not (passes_through and name in op.reads)]


def _is_batch_norm(op: Operation) -> bool:
    return op.type.removesuffix("_").endswith("batch_norm")


def _is_frozen(op: Operation) -> bool:
    flags = (op.attrs.get(name, False) for name in ("is_test", "use_global_stats", "trainable_statistics"))
    return _is_batch_norm(op) and has_fixed_statistics(*flags)
