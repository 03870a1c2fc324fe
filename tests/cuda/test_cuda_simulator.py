"""The simulator shows the mistakes that a GPU would punish."""

import pytest

from oarlock import ops
from oarlock.backends.cuda import kernel
from tests.cuda.cases import Case
from tests.cuda.simulator import SimulatedGpu

PRODUCT = Case(lambda a, b: a @ b, [(70, 160), (160, 64)])


def test_a_missing_barrier_gives_a_wrong_result(simulator, monkeypatch):
    monkeypatch.setattr(SimulatedGpu, "barrier", lambda self: None)
    with pytest.raises(AssertionError, match="not equal"):
        PRODUCT.check()


def test_waiting_for_one_group_of_copies_too_few_gives_a_wrong_result(simulator, monkeypatch):
    wait = SimulatedGpu.await_copies
    monkeypatch.setattr(SimulatedGpu, "await_copies", lambda self, pending: wait(self, pending + 1))
    with pytest.raises(AssertionError, match="not equal"):
        PRODUCT.check()


def test_a_misaligned_vector_is_reported(simulator, monkeypatch):
    monkeypatch.setattr(kernel, "aligned_lanes", lambda *_: 16)
    with pytest.raises(AssertionError, match="misaligned"):
        Case(lambda x: -ops.narrow(x, 0, 1, 2), [(4,)], free=0).check("int16")
