"""Each test that asks for `driver` runs on the simulator, and under the mark `gpu` on a real GPU."""

import sys

import pytest

from oarlock.driver.cuda import nvidia
from tests.cuda.simulator import SimulatedDriver


@pytest.fixture
def simulator(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("the simulator switches threads through glibc")
    simulated = SimulatedDriver(processors=2)
    monkeypatch.setattr(nvidia, "shared_driver", lambda: simulated)
    return simulated


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def driver(request):
    return request.getfixturevalue("simulator") if request.param == "simulated" else nvidia.shared_driver()
