"""Every node test of the `onnx` package passes, but for those in conformance.json."""

import pytest

from tests.onnx_frontend.conformance import cases, listed, outcome
from tests.onnx_frontend.harness import compiled, interpreted


@pytest.mark.parametrize(
    ("run", "stride"),
    [(interpreted, 1), (compiled, 13), pytest.param(compiled, 1, marks=pytest.mark.slow)],
    ids=["interpreted", "a sample compiled", "compiled"],
)
def test_node_cases(run, stride):
    """Whether a case is off by rounding can depend on the processor, so such a case may also pass."""
    expected, surprises = listed(run), {}
    assert expected.keys() <= cases().keys()
    for name in sorted(cases())[::stride]:
        verdict, reason = outcome(cases()[name], run)
        wanted = expected.get(name, "passed")
        if verdict != wanted and (wanted, verdict) != ("rounding", "passed"):
            surprises[name] = f"{verdict}, not {wanted}: {reason}"
    assert not surprises
