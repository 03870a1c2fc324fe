"""Choosing a GPU, and what needs a process of its own."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import oarlock
from tests.cuda.test_cuda_runtime import graph_of

AFTER_THE_MAIN_THREAD = """
import threading
import numpy as np
import oarlock
from oarlock import ops
from oarlock.driver.cuda import nvidia
from oarlock.ir import Graph
from tests.cuda.simulator import SimulatedDriver

def run():
    threading.main_thread().join()
    driver = SimulatedDriver()
    nvidia.shared_driver = lambda ordinal: driver
    x = ops.parameter("x", "int32", [3])
    print(*oarlock.compile(Graph([x], [-x, ops.cumsum(x, 0)]), target="cuda").run([np.int32([1, 2, 3])]))

threading.Thread(target=run).start()
"""


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )


@pytest.mark.skipif(not any(metadata.distributions(name="cuda-bindings")), reason="needs cuda-bindings")
def test_the_calls_to_the_driver():
    """The mock must be in place before the bindings are imported, and cannot be taken out again."""
    result = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/cuda/on_mock_driver.py")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_first_run_after_the_main_thread_has_ended():
    result = python("-c", AFTER_THE_MAIN_THREAD)
    assert (result.stdout, result.stderr) == ("[-1 -2 -3] [1 3 6]\n", "")


@pytest.mark.parametrize("target", ["gpu", "cuda:", "cuda:-1", "cuda:0,1", "cuda:1.0", "cpu:0", 1, None])
def test_a_target_that_names_no_device_is_refused(target):
    with pytest.raises(oarlock.OarlockError, match="target must be cpu, cuda, or cuda:N"):
        oarlock.compile(graph_of(abs, [3]), target=target)
