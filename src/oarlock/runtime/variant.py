"""One compilation of a model, for all shapes or for some, on its device."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from oarlock.ir import Array
from oarlock.ir.graph import RANK_OF, with_own_ranks
from oarlock.program import Compiled, HostCall
from oarlock.runtime.bounded import Bounded
from oarlock.runtime.executor import Device, Executor, Sizes
from oarlock.runtime.ports import Shapes, bind_sizes
from oarlock.runtime.stages import steps_within
from oarlock.runtime.timing import Timing

_MOST_SHAPES = 64
_shape_of = operator.attrgetter("shape")


class Variant:
    def __init__(self, compiled: Compiled, device: Device) -> None:
        self.compiled = compiled
        self._device = device
        self._executor = Executor(compiled.program, self._device)
        self._declared = [view.shape for view in compiled.program.inputs]
        self._has_ranks = any(name.startswith(RANK_OF) for name in compiled.output_names)
        self._sizes: Bounded[Shapes, Sizes] = Bounded(_MOST_SHAPES)

    @property
    def has_guards(self) -> bool:
        """Whether there may be shapes that only another variant can take."""
        program = self.compiled.program
        calls = (step for step in steps_within(program) if isinstance(step, HostCall))
        return bool(program.guards) or any(region.guards for call in calls for region in call.regions)

    def run(self, arrays: Sequence[Array], timings: list[Timing] | None) -> list[Array]:
        shapes = tuple(map(_shape_of, arrays))
        sizes = self._sizes.get(shapes)
        if sizes is None:
            sizes = self._sizes.remember(
                shapes, bind_sizes(self.compiled.input_names, self._declared, shapes)
            )
        device = self._device
        outputs = device.deliver(self._executor.run([*map(device.borrow, arrays)], sizes, timings), arrays)
        return with_own_ranks(self.compiled.output_names, outputs) if self._has_ranks else outputs
