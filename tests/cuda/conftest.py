"""Each test that asks for `driver` runs on the simulator, and under the mark `gpu` on a real GPU."""

from dataclasses import replace

import pytest

from oarlock.driver.cuda import nvidia
from tests.cuda.cases import PROCESSORS
from tests.cuda.simulator import SimulatedDriver


@pytest.fixture
def simulator(monkeypatch):
    simulated = SimulatedDriver()
    monkeypatch.setattr(nvidia, "shared_driver", lambda ordinal: simulated)
    return simulated


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def whole_driver(request):
    """Kernels are chosen for all of its processors, as they are for a user."""
    return request.getfixturevalue("simulator") if request.param == "simulated" else nvidia.shared_driver(0)


@pytest.fixture
def driver(whole_driver, monkeypatch):
    """Kernels are chosen for few processors, so that small tensors get those that large ones would."""
    monkeypatch.setattr(whole_driver, "gpu", replace(whole_driver.gpu, processors=PROCESSORS))
    return whole_driver
