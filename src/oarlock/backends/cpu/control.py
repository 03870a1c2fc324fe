"""The sites that the evaluator does itself: branches, loops, reading sizes and drawing random bits."""

from __future__ import annotations

from oarlock import ops
from oarlock.backends.fusion.sites import Site
from oarlock.backends.interface import CompileRegion
from oarlock.program import Branch, Draw, Loop, ReadSizes, Step


def control_step(site: Site, compile_region: CompileRegion) -> Step | None:
    if site.anchor is None:
        return None
    operands, results = site.operands, tuple(site.views[y] for y in site.anchor.outputs if y in site.views)
    match op := site.anchor.op:
        case ops.ReadSizes():
            return ReadSizes(op.names, *operands)
        case ops.Entropy():
            return Draw(*results)
        case ops.If():
            regions = compile_region(op.then, 0), compile_region(op.otherwise, 0)
            return Branch(operands[0], operands[1:], results, op.fresh, *regions)
        case ops.While():
            body = compile_region(op.body, op.carried)
            return Loop(operands[0], operands[1:], results, op.fresh, body, op.carried, op.varying)
    return None
