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

#: Cases whose tolerance is tighter than their own arithmetic. They do not count as passed.
OUT_OF_REACH = {
    r"logsoftmax_small_log_probability.*expanded": "the graph as written rounds log(1 + tiny) to 0",
    r"dft_inverse(_opset19)?$": "it expects the reference's rounding error, 2e-7, where the answer is 0",
    r"attention_4d_causal_fp16": "it expects a softmax whose every step is rounded to float16",
}


@functools.cache
def cases():
    """All but those whose expected result is one draw of random numbers."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node") if "bernoulli" not in case.name}


def _array(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if np.isscalar(data) else data


def _differs_by_rounding(results, expected):
    """By at most one unit in the last place of the largest expected element, or of 1 if that is larger."""
    return all(
        np.abs(y.astype(float) - w).max() <= np.finfo(w.dtype).eps * max(np.abs(w).max(), 1)
        for y, w in zip(results, expected, strict=True)
    )


def outcome(case, run):
    """("passed", "refused", "rounding" or "FAILED", and why). The tolerances are the case's own."""
    ((inputs, outputs),) = case.data_sets
    feeds = {info.name: _array(data) for info, data in zip(case.model.graph.input, inputs, strict=True)}
    try:
        results, expected = run(case.model, feeds), list(map(_array, outputs))
        assert_same(results, expected, case.rtol, case.atol)
    except Unsupported as error:
        return "refused", error.message
    except Exception as error:
        for pattern, reason in OUT_OF_REACH.items():
            if re.search(pattern, case.name) and _differs_by_rounding(results, expected):
                return "rounding", reason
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
