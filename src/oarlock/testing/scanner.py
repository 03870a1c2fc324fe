"""Checks rewrite rules on programs that hypothesis draws, and shrinks a failure to a call to paste."""

import bisect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from oarlock import api, passes
from oarlock.errors import OarlockError
from oarlock.ir import Array, Constant, Graph, Input, interpret
from oarlock.ir.verifier import BrokenGraph
from oarlock.passes import Event, Rule
from oarlock.testing.checks import assert_close
from oarlock.testing.configs import ProgramConfig

#: A Paddle program, or a graph with an array for each input.
Program: TypeAlias = ProgramConfig | tuple[Graph, Sequence[Array]]
Rules: TypeAlias = Sequence[str | Rule]


def remaining_ops(graph: Graph) -> list[str]:
    """The names of the graph's ops in order, without its inputs and constants."""
    return [node.op.name for node in graph.nodes if not isinstance(node.op, Input | Constant)]


def check_passes(
    program: Program,
    rules: Rules = (),
    *,
    alone: bool = False,
    remaining: Sequence[str] | None = None,
    tolerance: float | None = None,
    compiled: bool = True,
) -> list[Event]:
    """The program gives the same results with and without optimisation, and the `remaining` ops are left.

    `rules` join the whole pipeline, unless they run `alone`. The optimised graph is `compiled`, or else
    interpreted; the original is interpreted in float64. Returns the firings.
    """
    graph, arrays = _built(program)
    chosen = rules if alone else [*passes.RULES, *rules]
    expected = interpret(graph, arrays, precise=True)
    log: list[Event] = []
    optimized = passes.optimize(graph, chosen, log=log)
    firings = [event for event in log if event.number]

    def is_wrong_after(limit: int) -> bool:
        partly = passes.optimize(graph, chosen, limit=limit)
        return bool(_difference(interpret(partly, arrays), expected, tolerance))

    actual = api.compile(optimized, passes=[]).run(list(arrays)) if compiled else interpret(optimized, arrays)
    if difference := _difference(actual, expected, tolerance):
        suspects = ["rounding in the program as written", *firings, "the back end"]
        culprit = suspects[bisect.bisect_left(range(len(firings) + 1), True, key=is_wrong_after)]
        raise AssertionError(f"the results differ, first through {culprit}\n{difference}\n{optimized}")
    if remaining is not None and remaining_ops(optimized) != list(remaining):
        refusals = "\n".join(dict.fromkeys(str(event) for event in log if not event.number))
        raise AssertionError(f"{remaining_ops(optimized)} remain, not {list(remaining)}\n{refusals}")
    return firings


def _built(program: Program) -> tuple[Graph, Sequence[Array]]:
    return program.build() if isinstance(program, ProgramConfig) else program


def _difference(actual: Sequence[Array], expected: Sequence[Array], tolerance: float | None) -> str:
    try:
        for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            assert_close(got, wanted, tolerance, f"output {position}")
    except AssertionError as difference:
        return str(difference)
    return ""


@dataclass
class ScanReport:
    """How many draws were programs, how many were not, and in how many each rule fired."""

    valid: int
    invalid: int
    fired: Counter[str]


def scan(
    program: Callable[..., Program],
    space: Mapping[str, Any],
    rules: Rules = (),
    *,
    remaining: Sequence[str] | Callable[..., Sequence[str] | None] | None = None,
    examples: int = 100,
    least_valid: int = 25,
    **options: Any,
) -> ScanReport:
    """`check_passes` on `program(**arguments)`, for arguments drawn from the same seed on every run.

    `space` gives each argument a hypothesis strategy or a list of choices. `remaining` may be a function of
    the arguments. A draw is invalid if making or interpreting its graph raises an `OarlockError`. The scan
    fails if fewer than `least_valid` draws were valid, or if one of `rules` never fired.
    """
    from hypothesis import HealthCheck, Phase, given, settings, strategies  # only a scan needs this extra

    report = ScanReport(0, 0, Counter())
    choices = [strategies.sampled_from(v) if isinstance(v, Sequence) else v for v in space.values()]

    @settings(
        max_examples=examples,
        derandomize=True,
        phases=[Phase.generate, Phase.shrink],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.tuples(*choices))
    def check(drawn: tuple[Any, ...]) -> None:
        arguments = dict(zip(space, drawn, strict=True))
        try:
            built = _built(program(**arguments))
            interpret(*built)
        except OarlockError:
            report.invalid += 1
            return
        left = remaining(**arguments) if callable(remaining) else remaining
        try:
            firings = check_passes(built, rules, remaining=left, **options)
        except (AssertionError, BrokenGraph, OarlockError) as failure:
            call = _call(program, arguments, rules, {"remaining": left, **options})
            raise AssertionError(f"To reproduce: {call}\n{failure}") from failure
        report.valid += 1
        report.fired.update({event.rule for event in firings})

    check()
    if report.valid < least_valid:
        raise AssertionError(f"only {report.valid} draws were valid, not {least_valid}: narrow the space")
    names = (rule.name if isinstance(rule, Rule) else rule for rule in rules)
    if idle := [name for name in names if not report.fired[name]]:
        raise AssertionError(f"{', '.join(idle)} never fired in {report.valid} valid draws")
    return report


def _call(
    program: Callable[..., Program], arguments: Mapping[str, Any], rules: Rules, options: Mapping[str, Any]
) -> str:
    listed = ", ".join(rule.name if isinstance(rule, Rule) else repr(rule) for rule in rules)
    drawn = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    given = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
    return f"check_passes({program.__name__}({drawn}), [{listed}]{given})"
