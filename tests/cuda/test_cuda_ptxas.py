"""NVIDIA's assembler takes every kernel, and keeps its values in registers."""

import re
import shutil
import subprocess

import pytest

from benchmarks import zoo
from oarlock import frontends, passes
from oarlock.backends import llvm
from oarlock.backends.cuda.gpu import Gpu
from oarlock.testing.random_graphs import random_graph
from tests.cuda.cases import CASES, PROCESSORS, PRODUCTS, launches
from tests.cuda.test_cuda_elementwise import DTYPES, every_function

NO_SPILLS = r"\b0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
# It needs 56 bytes more than 128 registers hold. Only a GPU can tell whether fewer threads would cost less.
KNOWN_TO_SPILL = {("3x3, largest tile", 90)}

pytestmark = [
    pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas from the CUDA toolkit"),
    pytest.mark.parametrize("capability", [80, 90]),
]


def assemble(graph, shapes, gpu, folder, may_spill=False):
    """The PTX of the graph's kernels, once each has passed."""
    texts = [llvm.assembly(code, gpu) for code in {launch.code for launch in launches(graph, shapes, gpu)}]
    for ptx in texts:
        (folder / "kernel.ptx").write_text(ptx)
        command = ["ptxas", "--verbose", f"--gpu-name={gpu.cpu}", "kernel.ptx"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert may_spill or re.search(NO_SPILLS, result.stderr), result.stderr
    return "".join(texts)


@pytest.mark.parametrize("name", CASES)
def test_float32_kernels(name, capability, tmp_path):
    graph, arrays = CASES[name].build("float32")
    gpu, may_spill = Gpu.of(capability, PROCESSORS), (name, capability) in KNOWN_TO_SPILL
    assert ".entry" in assemble(graph, [x.shape for x in arrays], gpu, tmp_path, may_spill)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["largest tile", "3x3", "transposed, uneven phases", "filter gradient"])
def test_half_precision_products(name, dtype, capability, tmp_path):
    graph, arrays = PRODUCTS[name].build(dtype)
    assert ".entry" in assemble(graph, [x.shape for x in arrays], Gpu.of(capability, PROCESSORS), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"), {"cls": (1, 3, 48, 192), "v4-det": (1, 3, 736, 960), "v4-rec": (6, 3, 48, 320)}.items()
)
def test_the_kernels_of_whole_models(name, shape, capability, tmp_path):
    graph = passes.optimize(frontends.read(frontends.locate(zoo.path(name))))
    assert ".entry" in assemble(graph, [shape], Gpu.of(capability, 132), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(150))
def test_the_kernels_of_random_graphs(seed, capability, tmp_path):
    graph, arrays = random_graph(seed + 1000 * capability)
    assemble(graph, [x.shape for x in arrays], Gpu.of(capability, 132), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_elementwise_function_and_cast(dtype, capability, tmp_path):
    assemble(every_function(dtype, 64), [[64], [64]], Gpu.of(capability, 132), tmp_path)
