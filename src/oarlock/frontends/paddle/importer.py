"""Turn a program into a graph, by running its ops on values."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from oarlock import ops
from oarlock.errors import ModelFileError, NeedsValues, Unsupported
from oarlock.frontends import Lengths, ranks
from oarlock.frontends.mapping import MOST_AXES, located
from oarlock.frontends.outputs import as_outputs
from oarlock.frontends.paddle import assertions, complex_numbers, control, variables
from oarlock.frontends.paddle.layouts import Layouts
from oarlock.frontends.paddle.mappers.quantization import with_stored_scales
from oarlock.frontends.paddle.program import Block, Operation, Program, Variable
from oarlock.frontends.paddle.registry import OPS, listed_name
from oarlock.ir import Array, Graph, Size, Symbol, Value, require

#: Each variable's tensor, tensor array or (in PIR) list of tensors.
Scope: TypeAlias = ChainMap[str, Any]


def to_graph(
    program: Program,
    weights: Mapping[str, Array] | None = None,
    values: Mapping[str, Array] | None = None,
    lengths: Lengths | None = None,
) -> Graph:
    """`weights` holds the parameters, and the other two are as for `frontends.read`."""
    used = [listed_name(op.type) for op in program.block.walk() if op.type not in STRUCTURAL_OPS]
    OPS.require([(op_type, 0) for op_type in used], program.name)
    parameters = {name: np.asarray(array) for name, array in (weights or {}).items()}
    trace = partial(_trace, program, parameters, values or {})
    kept = variables.state_of(program, parameters)
    state = [Variable(name, parameters[name].dtype, parameters[name].shape) for name in kept]
    if values:  # a run with other values may have left other sizes
        state = [replace(variable, shape=(-1,) * len(variable.shape)) for variable in state]
    # Which sizes of the state are free is settled without `lengths`, so that all variants agree on it.
    while True:
        graph = trace(state, {} if state else lengths or {})
        inputs, outputs = (
            graph.inputs[len(program.inputs) :],
            graph.outputs[len(graph.outputs) - len(state) :],
        )
        if (widened := list(map(_widened, state, inputs, outputs))) == state:
            return trace(state, lengths) if state and lengths else graph
        state = widened


def _trace(
    program: Program,
    parameters: Mapping[str, Array],
    values: Mapping[str, Array],
    state: Sequence[Variable],
    lengths: Lengths,
) -> Graph:
    """The graph in which the parameters that are `state` are the last inputs and the last outputs."""
    inputs = {x.name: _input(x, lengths.get(x.name, ())) for x in (*program.inputs, *state)}
    constants = {name: array for name, array in parameters.items() if name not in inputs} | dict(values)
    scope = ChainMap(inputs | {name: ops.constant(np.asarray(array)) for name, array in constants.items()})
    names = [*(name for name, _ in program.outputs), *(f"next {x.name}" for x in state)]
    fetched = [*(variable for _, variable in program.outputs), *(x.name for x in state)]
    initial = tuple(parameters[x.name] for x in state)
    scope.update(asserted := assertions.initial(program.block))
    try:
        _Importer(program, [*fetched, *asserted]).run(program.block, scope)
    except NeedsValues as error:
        if not set(error.names) <= set(inputs):
            raise Unsupported("an axis or the like changes in a loop", where=error.where) from None
        error.inputs, error.state = {name: x.type for name, x in inputs.items()}, initial
        error.outputs = {name: _input(y).type for name, y in zip(names, (*program.declared_outputs, *state))}
        raise
    with located(program.name):
        results = as_outputs([(name, _fetch(scope, variable)) for name, variable in program.outputs])
        outputs = [y for _, y in results]
        outputs += [_as_state(ranks.settled(_fetch(scope, x.name)), inputs[x.name], x.name) for x in state]
        names[: len(program.outputs)] = [name for name, _ in results]
        outputs = assertions.checked(outputs, {name: scope[name] for name in asserted})
        graph = Graph(list(inputs.values()), outputs, names, name=program.name, state=initial)
        fixed = _sizes_that_weights_fix(graph)
        return graph.substitute(fixed) if fixed else graph


def _as_state(after: Value, before: Value, name: str) -> Value:
    """What a run leaves in a variable, in the form in which the next one takes it."""
    if {before.rank, after.rank} == {0, 1} and after.type.count == 1:
        after = ops.reshape(after, [1] * before.rank)
    if (after.dtype, after.rank) != (before.dtype, before.rank):
        raise Unsupported(
            f"the variable {name} is kept between runs, but turns from {before.type} into {after.type}",
            hint="create it with the dtype and the rank that it will have",
        )
    return after


def _widened(variable: Variable, before: Value, after: Value) -> Variable:
    """The variable with a free size on each axis whose length a run may change."""
    sizes = zip(variable.shape, before.shape, after.shape, strict=True)
    return replace(variable, shape=tuple(n if old == new else -1 for n, old, new in sizes))


def _input(variable: Variable, lengths: Sequence[int | None] = ()) -> Value:
    fixed = {axis: n for axis, n in enumerate(lengths) if n is not None}
    wanted = (fixed.get(axis, n) for axis, n in enumerate(variable.shape))
    shape = [n if n >= 0 else Symbol.declared(f"{variable.name}.{axis}") for axis, n in enumerate(wanted)]
    return ops.parameter(variable.name, variable.dtype, shape)


def _fetch(scope: Scope, name: str) -> Any:
    if not isinstance(ranks.settled(content := _read(scope, name)), Value):
        raise Unsupported(f"the output {name} is not a tensor", hint="stack or concatenate it in the model")
    return content


def _sizes_that_weights_fix(graph: Graph) -> dict[Symbol, Size]:
    """Exporters often declare the channels dynamic too, though a filter leaves them one value."""
    declared = {size for x in graph.inputs for size in x.shape if isinstance(size, Symbol)}
    fixed: dict[Symbol, Size] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Conv | ops.ConvTranspose | ops.MatMul):
            x, w = node.inputs[:2]
            channels, expected = x.shape[-1], w.shape[-2] * node.op.attributes.get("groups", 1)
            if isinstance(channels, Symbol) and channels in declared and isinstance(expected, int):
                fixed[channels] = expected
    return fixed


def _read(scope: Scope, name: str) -> Any:
    if (content := scope.get(name)) is None:
        raise ModelFileError(
            f"{name} is read, but nothing gives it a value",
            hint="outputs that serve only training, such as masks and saved statistics, are not computed",
        )
    return content


def _as_vector(x: Any) -> list[Any]:
    return [ops.reshape(x, [1]) if isinstance(x, Value) and not x.rank else x]


def _describe(name: str, content: Any) -> str:
    return f"{name}: {content.type}" if isinstance(content, Value) else name


class _Importer:
    def __init__(self, program: Program, fetched: Sequence[str]) -> None:
        self.name = program.name
        self.numbers = {id(op): number for number, op in enumerate(program.block.walk())}
        self.readers = Counter([*variables.reads(program.block), *fetched])
        self.vectors = program.vectors
        self.layouts = Layouts()

    def run(self, block: Block, scope: Scope) -> None:
        for op in block.ops:
            with located(self.where(op, scope)):
                self.in_each_case(op, scope)

    def in_each_case(self, op: Operation, scope: Scope) -> None:
        """Runs the op for each rank of what it and its blocks read."""
        run = partial(STRUCTURAL_OPS.get(op.type, _Importer.mapped), self, op)
        read = variables.reads(Block([op]))
        if not (varying := {name: x for name in read if isinstance(x := scope.get(name), ranks.Cases)}):
            run(scope)
            return
        before = dict(scope)  # it may be run again when later ops have assigned to its operands
        written: dict[str, Any] = {}

        def step(*operands: Any) -> list[Any]:
            run(after := ChainMap({}, dict(zip(varying, operands)), before))
            written.update(after.maps[0])
            return list(after.maps[0].values())

        results = ranks.apply(step, list(varying.values()))
        scope.update(zip(written, results))

    def where(self, op: Operation, scope: Scope) -> str:
        operands = ", ".join(_describe(name, scope.get(name)) for name in op.reads[:6])
        return f"{self.name}, op {self.numbers[id(op)]}, {op.type}({operands})"

    def mapped(self, op: Operation, scope: Scope) -> None:
        slots = {slot: [_read(scope, name) for name in names] for slot, names in op.inputs.items() if names}
        slots |= with_stored_scales(op, slots)
        for slot, result in (complex_numbers.apply(op, slots) or self.layouts.apply(op, slots)).items():
            names = op.outputs.get(slot, ())
            if not self.vectors.isdisjoint(names):
                (result,) = ranks.apply(_as_vector, [result])
            if isinstance(result, Value):
                require(result.rank <= MOST_AXES, f"its result has the absurd rank {result.rank}")
            is_spread = isinstance(result, list) and not slot.isdigit() and names
            scope.update(zip(names, result, strict=True) if is_spread else dict.fromkeys(names, result))

    def combine(self, op: Operation, scope: Scope) -> None:
        scope[op.writes[0]] = [_read(scope, name) for name in op.reads]

    def split(self, op: Operation, scope: Scope) -> None:
        scope.update(zip(op.writes, _read(scope, op.reads[0]), strict=True))

    def pick(self, op: Operation, scope: Scope) -> None:
        scope[op.writes[0]] = _read(scope, op.reads[0])[op.attrs["index"]]

    def skip(self, op: Operation, scope: Scope) -> None:
        """For ops without an effect on any result."""

    def assert_(self, op: Operation, scope: Scope) -> None:
        scope[assertions.variable_of(op)] &= ops.reduce_all(_read(scope, assertions.condition_of(op)))

    def escaping(self, op: Operation, scope: Scope) -> list[str]:
        """The outer variables that the op's blocks assign to, and that something may read afterwards."""
        inside = Counter(name for block in op.blocks for name in variables.reads(block))
        again = set().union(*map(variables.read_before_written, op.blocks))  # by the next turn of a loop
        written = (name for block in op.blocks for name in variables.changed(block))
        outer = [name for name in dict.fromkeys(written) if name in scope or name in op.writes]
        return [name for name in outer if name in again or self.readers[name] > inside[name]]

    def region(
        self, block: Block, scope: Scope, given: control.Variables, names: Sequence[str], kept: Sequence[str]
    ) -> control.Variables:
        """Run a block on `given`. Its results, under `names`, and what it leaves in the variables `kept`."""
        inner = scope.new_child(dict(given))
        self.run(block, inner)
        results = zip(names, (inner.get(name) for name in block.results), strict=True)
        return {**{name: inner.get(name) for name in kept}, **dict(results)}

    def if_(self, op: Operation, scope: Scope) -> None:
        """PIR's `if`, or a legacy block that has no else and no results of its own."""
        then, otherwise = (*op.blocks, Block([]))[:2]
        (condition,) = op.inputs.get("Cond") or op.inputs["0"]
        if not op.attrs.get("is_scalar_condition", "Cond" not in op.inputs):
            raise Unsupported("is_scalar_condition=False, which tests for empty tensors, is not supported")
        names, kept = op.writes if then.results else [], self.escaping(op, scope)
        branches = (partial(self.region, block, scope, {}, names, kept) for block in (then, otherwise))
        scope.update(control.branch(_read(scope, condition), *branches))

    def select_input(self, op: Operation, scope: Scope) -> None:
        def chosen(name: str) -> Callable[[], control.Variables]:
            return lambda: {op.writes[0]: scope.get(name)}

        otherwise, then = map(chosen, op.inputs["X"])
        scope.update(control.branch(_read(scope, op.inputs["Mask"][0]), then, otherwise))

    def while_(self, op: Operation, scope: Scope) -> None:
        """PIR's block takes the loop's variables and yields the condition first; a legacy one assigns."""
        (block,) = op.blocks
        condition, *operands = op.inputs.get("Condition") or op.reads
        kept = [name for name in self.escaping(op, scope) if name != condition]
        names = [condition, *block.arguments] if block.results else []
        results = dict(zip(block.arguments, op.writes))
        unused = {name for name in results if not self.readers[name] and not self.readers[results[name]]}

        def body(before: control.Variables) -> tuple[Value, control.Variables]:
            after = dict(self.region(block, scope, before, names, [condition, *kept]))
            again = ranks.settled(after.pop(condition))
            if not isinstance(again, Value):
                raise ModelFileError("the loop's condition is not a tensor")
            return again, {name: after[name] for name in before}

        start = {name: scope.get(name) for name in kept}
        start.update(zip(block.arguments, (_read(scope, name) for name in operands), strict=True))
        final = control.loop(_read(scope, condition), body, {n: start[n] for n in start if n not in unused})
        scope.update({results.get(name, name): content for name, content in final.items()})
        if not block.results:
            scope[condition] = ops.full_like(scope[condition], False)


#: The ops that are about variables and blocks, not about tensors.
STRUCTURAL_OPS: dict[str, Callable[[_Importer, Operation, Scope], None]] = {
    "builtin.combine": _Importer.combine,
    "builtin.split": _Importer.split,
    "builtin.slice": _Importer.pick,
    "builtin.set_parameter": _Importer.skip,
    "builtin.shadow_output": _Importer.skip,
    **dict.fromkeys(assertions.ASSERT_OPS, _Importer.assert_),
    "conditional_block": _Importer.if_,
    "conditional_block_infer": _Importer.if_,
    "select_input": _Importer.select_input,
    "while": _Importer.while_,
    "pd_op.if": _Importer.if_,
    "pd_op.while": _Importer.while_,
}
