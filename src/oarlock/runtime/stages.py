"""A program cut into stages: segments of launches, and the host calls between them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from oarlock.ir import Guard, Symbol
from oarlock.program import Buffer, HostCall, Launch, Program, ReadSizes, Step, View


@dataclass
class Stage:
    """Steps whose sizes are all known when the first begins: some launches, or one host call."""

    steps: list[Step]
    guards: list[Guard] = field(default_factory=list)  # to check before it
    lives: dict[Buffer, tuple[int, int]] = field(default_factory=dict)  # of buffers that it alone uses
    shared: list[Buffer] = field(default_factory=list)  # the others that it uses, but for constants
    born: list[Buffer] = field(default_factory=list)  # those of `shared` that it is the first to use
    dying: list[Buffer] = field(default_factory=list)  # and those that are not needed after it

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def buffers_of(step: Step) -> list[Buffer]:
    if isinstance(step, HostCall):
        return [*(view.buffer for view in step.inputs), *step.outputs]
    assert isinstance(step, Launch)
    return [argument for argument in step.arguments if isinstance(argument, Buffer)]


def steps_within(program: Program) -> Iterator[Step]:
    """Every step, those of the regions included."""
    for step in program.steps:
        yield step
        for region in step.regions if isinstance(step, HostCall) else ():
            yield from steps_within(region)


def split(program: Program, most_launches: int, use_arena: bool = True) -> list[Stage]:
    """Segments and host calls. Without `use_arena`, every buffer gets memory of its own."""
    stages = _cut(map(_as_call, program.steps), most_launches)
    _place_guards(stages, program.guards)
    inputs, outputs = {view.buffer for view in program.inputs}, [view.buffer for view in program.outputs]

    users: dict[Buffer, list[Stage]] = {buffer: [] for buffer in outputs}
    for stage in stages:
        for index, step in enumerate(stage.steps):
            for buffer in buffers_of(step):
                if buffer not in stage.lives:
                    users.setdefault(buffer, []).append(stage)
                stage.lives[buffer] = stage.lives.get(buffer, (index,))[0], index

    edges = {*inputs, *outputs}
    for buffer, using in users.items():
        using = using or [stages[-1]]  # an empty output, which nothing writes
        is_temporary = buffer.data is None and buffer not in edges
        if use_arena and is_temporary and len(using) == 1 and isinstance(using[0].steps[0], Launch):
            continue
        for stage in using:
            stage.lives.pop(buffer, None)
        if buffer.data is None:
            for stage in using:
                stage.shared.append(buffer)
            if buffer not in inputs:
                using[0].born.append(buffer)
            if buffer not in edges:
                using[-1].dying.append(buffer)
    return stages


def _as_call(step: Step) -> Step:
    if not isinstance(step, ReadSizes):
        return step
    from oarlock import ops

    x = ops.parameter("sizes", step.view.dtype, step.view.shape)
    return HostCall(ops.ReadSizes(step.symbols)(x).node, (step.view,), (View.allocate(x.type).buffer,))


def _cut(steps: Iterable[Step], most_launches: int) -> list[Stage]:
    """A segment, if only an empty one, comes first and after each host call: it checks the new guards."""
    stages = [Stage([])]
    for step in steps:
        if isinstance(step, HostCall):
            stages += [Stage([step]), Stage([])]
        elif len(stages[-1].steps) < most_launches:
            stages[-1].steps.append(step)
        else:
            stages.append(Stage([step]))
    return stages


def _place_guards(stages: list[Stage], guards: Iterable[Guard]) -> None:
    """Each guard goes to the first stage that knows all its symbols."""
    known_from: dict[Symbol, int] = {}
    for index, stage in enumerate(stages):
        for step in stage.steps:
            if isinstance(step, HostCall):
                known_from.update(dict.fromkeys(step.node.op.binds, index + 1))
    for guard in guards:
        stages[max((known_from.get(symbol, 0) for symbol in guard.symbols), default=0)].guards.append(guard)
