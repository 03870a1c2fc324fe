"""Every node test of the `onnx` package passes or is refused."""

from collections import defaultdict

import pytest

from tests.onnx_frontend.conformance import cases, outcome
from tests.onnx_frontend.harness import compiled, interpreted


@pytest.mark.parametrize(
    ("run", "stride"),
    [(interpreted, 1), (compiled, 13), pytest.param(compiled, 1, marks=pytest.mark.slow)],
    ids=["interpreted", "a sample compiled", "compiled"],
)
def test_node_cases(run, stride):
    outcomes = defaultdict(dict)
    for name in sorted(cases())[::stride]:
        verdict, reason = outcome(cases()[name], run)
        outcomes[verdict][name] = reason
    assert not outcomes["FAILED"]
    assert len(outcomes["passed"]) >= (1900 if stride == 1 else 1800 // stride)
