"""The scanner itself: it catches a wrong rule, shrinks the case, and refuses a scan that shows nothing."""

import re

import pytest
from hypothesis import strategies as st

from oarlock.ir import Value
from oarlock.ops import Conv
from oarlock.passes import Const, P, rule
from oarlock.testing import check_passes, scan
from tests.passes.programs import program


@rule(P.conv(P.x + P.a, P.w, P.b), exact=False)
def forget_the_padding(conv: Conv, x: Value, a: Const, w: Const, b: Const):
    """Wrong at the border, where the filter sees zeros and not `a`."""
    return conv(x, w, b + a * w.op.array.sum((0, 1)))


@program
def shifted_conv(m, width, pad):
    return m.conv(m.input(1, width, 2) + 1, 2, 3, pad=pad)


def test_a_wrong_rule_is_caught_named_and_shrunk_to_a_call_that_can_be_pasted():
    space = dict(width=st.integers(3, 40), pad=st.integers(0, 5))
    with pytest.raises(AssertionError, match="first through forget_the_padding at") as failure:
        scan(shifted_conv, space, [forget_the_padding], compiled=False)
    call = re.match("To reproduce: (.*)", str(failure.value))[1]
    assert call == "check_passes(shifted_conv(width=3, pad=1), [forget_the_padding], compiled=False)"
    with pytest.raises(AssertionError, match="the results differ"):
        eval(call)


def test_the_same_rule_passes_where_it_is_right_and_can_run_alone():
    space = dict(width=range(1, 40), pad=[0])
    report = scan(shifted_conv, space, [forget_the_padding], alone=True, compiled=False)
    assert (report.valid, report.invalid, report.fired) == (37, 2, {"forget_the_padding": 37})


def test_too_few_valid_draws_fail():
    with pytest.raises(AssertionError, match="only 1 draws were valid"):
        scan(shifted_conv, dict(width=[1, 2, 3], pad=[0]), least_valid=2, compiled=False)


def test_a_rule_that_never_fires_fails():
    with pytest.raises(AssertionError, match="fold_addend_before_conv never fired"):
        scan(shifted_conv, dict(width=range(30), pad=[1]), ["fold_addend_before_conv"], compiled=False)


def test_unexpected_ops_fail_with_the_reasons_why_rules_declined():
    with pytest.raises(AssertionError, match=r"\['add', 'conv'\] remain(.|\n)*not added to the zero padding"):
        check_passes(shifted_conv(width=4, pad=1), remaining=["conv"], compiled=False)
