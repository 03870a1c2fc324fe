"""The node tests of the `onnx` package. `python -m tests.onnx_frontend.conformance` counts the outcomes.

Every case must pass unless conformance.json lists it. `--update` rewrites the list for the cases it runs.
"""

import functools
import json
import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import typer
from onnx.backend.test.loader import load_model_tests

from oarlock.errors import Unsupported
from tests.onnx_frontend.harness import assert_same, compiled, interpreted, onnx_runtime

EXCEPTIONS = Path(__file__).with_suffix(".json")
#: Cases whose tolerance is tighter than their own arithmetic. They do not count as passed.
OUT_OF_REACH = {
    r"logsoftmax_small_log_probability.*expanded": "the graph as written rounds log(1 + tiny) to 0",
    r"dft_inverse(_opset19)?$": "it expects the reference's rounding error, 2e-7, where the answer is 0",
    r"attention_4d_causal_fp16": "it expects a softmax whose every step is rounded to float16",
}
#: Cases in which the result is ONNX Runtime's, which is not the one that they expect.
DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "it counts the overhang",
}
DRAWN = r"bernoulli|training_dropout(?!_zero_ratio)"


@functools.cache
def cases():
    """All but those whose expected result is one draw of random numbers."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node") if not re.search(DRAWN, case.name)}


def _array(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    if isinstance(data, list):
        return list(map(_array, data))
    return np.asarray(data) if np.isscalar(data) else data


def _differs_by_rounding(results, expected):
    """By at most one unit in the last place of the largest expected element, or of 1 if that is larger."""
    return all(
        np.abs(y.astype(float) - w).max() <= np.finfo(w.dtype).eps * max(np.abs(w).max(), 1)
        for y, w in zip(results, expected, strict=True)
    )


def outcome(case, run):
    """("passed", "refused", "rounding", "disputed" or "FAILED", and why), by the case's own tolerances."""
    ((inputs, outputs),) = case.data_sets
    feeds = {info.name: _array(data) for info, data in zip(case.model.graph.input, inputs, strict=True)}
    try:
        results, expected = run(case.model, feeds), list(map(_array, outputs))
        if case.name in DISPUTED:
            assert_same(results, onnx_runtime(case.model, feeds), case.rtol, case.atol)
            return "disputed", DISPUTED[case.name]
        assert_same(results, expected, case.rtol, case.atol)
    except Unsupported as error:
        return "refused", error.message
    except Exception as error:
        for pattern, reason in OUT_OF_REACH.items():
            if re.search(pattern, case.name) and _differs_by_rounding(results, expected):
                return "rounding", reason
        return "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return "passed", ""


def _heading(verdict, run):
    """The front end refuses the same cases however the rest are run."""
    return verdict if verdict == "refused" else f"{verdict}, {run.__name__}"


def listed(run):
    """The verdict of each case that does not pass."""
    lists = json.loads(EXCEPTIONS.read_text())
    known = {name: verdict for verdict in ("refused", "rounding") for name in lists[_heading(verdict, run)]}
    return known | dict.fromkeys(DISPUTED, "disputed")


def _update(verdicts, run):
    lists, verdicts = json.loads(EXCEPTIONS.read_text()), listed(run) | verdicts
    for kind in "refused", "rounding":
        lists[_heading(kind, run)] = sorted(name for name in cases() if verdicts.get(name) == kind)
    EXCEPTIONS.write_text(json.dumps(lists, indent=2) + "\n")


def main(pattern: str = "", interpret: bool = False, update: bool = False):
    """Run the cases whose names match a pattern, compiled or through the interpreter."""
    run, verdicts = interpreted if interpret else compiled, {}
    for name in filter(re.compile(pattern).search, cases()):
        verdicts[name], reason = outcome(cases()[name], run)
        if reason:
            print(verdicts[name], name, reason, flush=True)
    print(dict(Counter(verdicts.values())))
    if update:
        _update(verdicts, run)
    raise typer.Exit("FAILED" in verdicts.values())


if __name__ == "__main__":
    typer.run(main)
