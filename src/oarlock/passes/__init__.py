"""Graph rewriting: named rules on one engine, and the pipeline of stages that applies them."""

from oarlock.ops import Pointwise
from oarlock.passes.engine import Event, Trace, rewrite
from oarlock.passes.halves import widen_float16
from oarlock.passes.patterns import Const, P, Scalar, Values
from oarlock.passes.pipeline import RULES, STAGES, fold_constants, optimize, stages
from oarlock.passes.rules import Context, Decline, Outcome, Rule, rule

__all__ = [
    "RULES",
    "STAGES",
    "Const",
    "Context",
    "Decline",
    "Event",
    "Outcome",
    "P",
    "Pointwise",
    "Rule",
    "Scalar",
    "Trace",
    "Values",
    "fold_constants",
    "optimize",
    "rewrite",
    "rule",
    "stages",
    "widen_float16",
]
