"""The node tests of the `onnx` package. `python -m tests.onnx_frontend.conformance` counts the outcomes."""

import functools
import re
import warnings
from collections import Counter

import numpy as np
import onnx
import typer
from onnx.backend.test.loader import load_model_tests

from oarlock.errors import Unsupported
from tests.onnx_frontend.harness import assert_same, compiled, interpreted


@functools.cache
def cases():
    """All but those whose expected result is one draw of random numbers."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node") if "bernoulli" not in case.name}


def _array(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if np.isscalar(data) else data


def check(case, run):
    """Raises `Unsupported` for a refusal. The tolerances are the case's own."""
    for inputs, expected in case.data_sets:
        feeds = {info.name: _array(data) for info, data in zip(case.model.graph.input, inputs, strict=True)}
        assert_same(run(case.model, feeds), list(map(_array, expected)), case.rtol, case.atol)


def outcome(case, run):
    """("passed", "refused" or "FAILED", and why)."""
    try:
        check(case, run)
    except Unsupported as error:
        return "refused", error.message
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return "passed", ""


def main(pattern: str = "", interpret: bool = False):
    """Run the cases whose names match a pattern, compiled or through the interpreter."""
    counts = Counter()
    for name in filter(re.compile(pattern).search, cases()):
        verdict, reason = outcome(cases()[name], interpreted if interpret else compiled)
        counts[verdict] += 1
        if reason:
            print(verdict, name, reason, flush=True)
    print(dict(counts))
    raise typer.Exit(bool(counts["FAILED"]))


if __name__ == "__main__":
    typer.run(main)
