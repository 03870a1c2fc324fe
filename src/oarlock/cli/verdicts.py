"""Tells a difference from an input on which rounding decides."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from oarlock.cli.graphs import nodes_within
from oarlock.cli.sensitivity import with_noise
from oarlock.errors import OarlockError
from oarlock.ir import BF16, F16, Array, Graph, interpret
from oarlock.ir.distances import errors_between

_NOISY_RUNS = 6  # each breaks a tie the other way about every other time
_MARGIN = 4  # between the largest error that noise has made, and the largest that it is taken to explain

Verdict = enum.IntEnum("Verdict", "AGREES INCONCLUSIVE DIFFERS")


class Judge:
    """Judges the errors of a graph's first outputs, whose float64 values for `arrays` are `expected`."""

    def __init__(
        self,
        graph: Graph,
        arrays: Sequence[Array],
        expected: Sequence[Array],
        tolerance: float | None,
        precision: str,
    ) -> None:
        self.graph, self.expected, self._arrays, self._precision = graph, expected, arrays, precision
        usual = _usual_tolerance(graph, precision)
        self.tolerance = usual if tolerance is None else tolerance
        self._notable = max(
            usual, self.tolerance
        )  # ordinary rounding is no excuse against a strict tolerance
        #: For each output, the largest notable error that noise has made.
        self._spreads = np.zeros(len(expected))

    def verdict(self, errors: Sequence[float]) -> Verdict:
        if max(errors, default=0) <= self.tolerance:
            return Verdict.AGREES
        noisy = with_noise(self.graph, self._precision)
        for _ in range(_NOISY_RUNS):
            if self._explains(errors):
                break
            spreads = self._errors_of(noisy)
            self._spreads = np.maximum(self._spreads, np.where(spreads > self._notable, spreads, 0))
        return Verdict.INCONCLUSIVE if self._explains(errors) else Verdict.DIFFERS

    def notes(self, names: Sequence[str]) -> list[str]:
        return [
            f"For this input, rounding alone changes {name}" + (f" by {x:.0e}." if np.isfinite(x) else ".")
            for name, x in zip(names, self._spreads)
            if x
        ]

    def _explains(self, errors: Sequence[float]) -> bool:
        return bool((errors <= np.maximum(self.tolerance, _MARGIN * self._spreads)).all())

    def _errors_of(self, noisy: Graph) -> Array:
        try:
            outputs = interpret(noisy, self._arrays)
        except OarlockError:  # another choice has led to sizes that the model cannot take
            return np.full(len(self.expected), np.inf)
        return np.array(errors_between(outputs[: len(self.expected)], self.expected))


def _usual_tolerance(graph: Graph, precision: str) -> float:
    """By the narrowest floats that the model computes with."""
    computed = (node for node in nodes_within(graph) if node.op.arithmetic)
    dtypes = {value.dtype for node in computed for value in node.outputs}
    return 1e-1 if precision == "bf16" or BF16 in dtypes else 1e-2 if F16 in dtypes else 1e-4
