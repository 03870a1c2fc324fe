"""`oarlock check` passes a sound model, and finds each kind of fault that we plant."""

import numpy as np
import pytest

from oarlock import passes
from oarlock.cli.diagnosis import relative_error
from oarlock.lang.elementwise import FUNCTIONS
from oarlock.passes import P, rule
from tests.cli.support import UPSCALER, oarlock, save_model

TWO_BRANCHES = """g (float[n, 8] x) => (float[n, 8] y) {
    a = Exp(x)  b = Sin(a)  c = Sqrt(x)  d = Tanh(c)  y = Add(b, d)
}"""


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Code compiled with a planted fault must not reach other tests."""
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("peer", ["Paddle", "ONNX Runtime"])
def test_a_sound_model_agrees_with_the_reference_and_its_own_engine(peer, tmp_path, capsys):
    arguments = [UPSCALER, "2x3x9x11"] if peer == "Paddle" else [save_model(tmp_path, TWO_BRANCHES), "3x8"]
    result = oarlock(capsys, "check", *arguments, "--json")
    assert result.status == 0
    assert list(result.json["errors"]) == ["float64 reference", peer]
    assert all(0 < error < 1e-6 for error in result.json["errors"]["float64 reference"].values())


ROUGH_OR_RANDOM = {
    "random numbers": "g (float[64] x) => (float[64] y) { r = RandomNormalLike(x) y = Add(x, r) }",
    "seeded numbers": "g (float[64] x) => (float[64] y) { y = RandomUniformLike <seed = 1.0> (x) }",
    "random numbers in a branch": """g (float[64] x, bool c) => (float[64] y) { y = If (c) <
        then_branch = t () => (float[64] p) { p = RandomNormalLike(x) },
        else_branch = e () => (float[64] q) { q = Neg(x) }> }""",
    "float16": "g (float16[64] x) => (float16[64] y) { a = Exp(x) y = Sin(a) }",
}


@pytest.mark.parametrize("name", ROUGH_OR_RANDOM)
def test_a_sound_model_passes_without_options(name, tmp_path, capsys):
    assert oarlock(capsys, "check", save_model(tmp_path, ROUGH_OR_RANDOM[name])).status == 0


def test_bf16_passes_without_a_tolerance(capsys):
    result = oarlock(capsys, "check", UPSCALER, "1x3x16x16", "--precision", "bf16", "--no-peer", "--json")
    assert (result.status, result.json["tolerance"]) == (0, 0.1)


def test_a_wrong_rule_is_named(own_cache, tmp_path, monkeypatch, capsys):
    @rule(P.sin(P.x))
    def small_angle(x):
        return x

    monkeypatch.setitem(passes.STAGES, "fold", (*passes.STAGES["fold"], small_angle))
    monkeypatch.setitem(passes.RULES, "small_angle", small_angle)
    result = oarlock(capsys, "check", save_model(tmp_path, TWO_BRANCHES), "3x8", "--no-peer", "--json")
    culprit = result.json["culprit"]
    assert (result.status, culprit["kind"], culprit["rule"]) == (3, "rewrite", "small_angle")
    assert "Sin" in culprit["where"]


def test_a_wrong_kernel_is_named(own_cache, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(FUNCTIONS, "sin", FUNCTIONS["cos"])
    result = oarlock(capsys, "check", save_model(tmp_path, TWO_BRANCHES), "3x8", "--no-peer")
    assert result.status == 3
    assert "Cause (kernel)" in result.out
    assert "First value to diverge: <sin" in result.out


def test_a_model_that_magnifies_rounding_is_told_apart(tmp_path, capsys):
    model = save_model(
        tmp_path, "g (float[8] x, float[8] big) => (float[8] y) { s = Add(x, big) y = Sin(s) }"
    )
    np.save(tmp_path / "big.npy", np.full(8, 1e7, np.float32))
    result = oarlock(capsys, "check", model, "8", tmp_path / "big.npy", "--no-peer", "--json")
    assert (result.status, result.json["culprit"]["kind"]) == (3, "rounding")


ERRORS = {
    "a tenth off": ([3.3, 4.4], [3.0, 4.0], 0.1),
    "NaN where it belongs": ([np.nan, 1], [np.nan, 1], 0),
    "a NaN too many": ([np.nan, 1], [1.0, 1], np.inf),
    "a NaN lost": ([1.0, 1], [np.nan, 1], np.inf),
    "the other infinity": ([np.inf], [-np.inf], np.inf),
    "all zeros expected": ([0.5], [0.0], 0.5),
    "an integer off by one": ([10**12 + 1], [10**12], np.inf),
    "another shape": ([[1.0]], [1.0], np.inf),
    "nothing at all": ([], [], 0),
}


@pytest.mark.parametrize("case", ERRORS)
def test_relative_error(case):
    actual, expected, error = ERRORS[case]
    assert relative_error(np.array(actual), np.array(expected)) == pytest.approx(error)
