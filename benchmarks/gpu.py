"""Races the CUDA target against PyTorch with cuDNN: `python -m benchmarks.gpu [ROW ...]`.

Inputs and outputs stay on the GPU, TF32 is off, and every output is checked. A time is the median from the
call until the GPU is idle. PyTorch gets the better of its two memory formats, and when compiled, the better
of running with and without CUDA graphs.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import oarlock
from benchmarks import in_torch, text, zoo
from oarlock import frontends, ops, passes
from oarlock.ir import Graph, as_dtype
from oarlock.runtime.ports import bind_sizes

TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}  # relative L2 error


def noise(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32).astype(as_dtype(dtype))


def single(function: Callable[..., Any], shape: tuple[int, ...], dtype: str = "float32") -> tuple[Graph, Any]:
    x = ops.parameter("x", dtype, shape)
    return Graph([x], [function(x)]), noise(shape, dtype)


def layer(shape: tuple[int, ...], weights: tuple[int, ...], dtype: str, **options: Any) -> tuple[Graph, Any]:
    """A convolution padded by 1, with bias and ReLU."""
    w, bias = noise(weights, dtype), noise((weights[options.get("transposed", False)],), dtype)
    conv = partial(ops.conv, w=ops.constant(w), bias=ops.constant(bias), pads=[(1, 1)] * 2, **options)
    return single(lambda x: ops.relu(conv(x)), shape, dtype)


def matmul(n: int, dtype: str) -> tuple[Graph, Any]:
    return single(lambda x: x @ ops.constant(noise((n, n), dtype)), (n, n), dtype)


def ocr(name: str, x: np.ndarray) -> tuple[Graph, Any]:
    return frontends.read(frontends.locate(zoo.path(name))), x


deconv = partial(layer, transposed=True, strides=(2, 2))
ROWS: dict[str, Callable[[], tuple[Graph, np.ndarray]]] = {
    "cls": lambda: ocr("cls", text.line_batch(1, 192)[0]),
    "v4-rec": lambda: ocr("v4-rec", text.line_batch(1)[0]),
    "v4-det": lambda: ocr("v4-det", text.page_batch()),
    "deconv-small": lambda: deconv((4, 16, 64, 64), (16, 16, 3, 3), "float32"),
    "deconv": lambda: deconv((8, 64, 64, 128), (128, 64, 4, 4), "float32", channels_last=True),
    "deconv-fp16": lambda: deconv((8, 64, 64, 128), (128, 64, 4, 4), "float16", channels_last=True),
    "deconv-bf16": lambda: deconv((8, 64, 64, 128), (128, 64, 4, 4), "bfloat16", channels_last=True),
    "conv": lambda: layer((32, 56, 56, 64), (64, 64, 3, 3), "float32", channels_last=True),
    "conv-fp16": lambda: layer((32, 56, 56, 64), (64, 64, 3, 3), "float16", channels_last=True),
    "matmul": lambda: matmul(4096, "float32"),
    "matmul-bf16": lambda: matmul(4096, "bfloat16"),
    "broadcast": lambda: single(lambda x: ops.broadcast_to(x, [128, *x.shape]), (64, 32, 16, 8)),
    "transpose": lambda: single(lambda x: ops.move_axis(x, 1, -1), (64, 64, 112, 112)),
}
MOVES_ONLY = ("broadcast", "transpose")


def latency(call: Callable[[], object], seconds: float = 0.1) -> float:
    times: list[float] = []
    while sum(times) < seconds or len(times) < 10:
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def copy_bytes_per_second() -> float:
    """Bytes read and written by a copy that is far larger than the cache."""
    source = torch.randn(2**28, device="cuda")
    return 2 * source.nbytes / latency(partial(torch.empty_like(source).copy_, source))


def contestants(graph: Graph, array: np.ndarray, compiled: bool) -> list[tuple[str, Callable[..., Any]]]:
    """PyTorch's ways to run the graph."""
    sizes = bind_sizes(graph.input_names, [graph.inputs[0].shape], [array.shape])
    fixed = passes.optimize(graph.substitute(sizes))
    modules = [in_torch.module(fixed, "cuda", channels_last) for channels_last in (False, True)]
    found = [("eager", lambda x, module=module: module(x).contiguous()) for module in modules]
    for mode in ("default", "reduce-overhead") * compiled:
        found.append(
            ("compiled", torch.compile(lambda x: modules[1](x).contiguous(), mode=mode, dynamic=False))
        )
    return found


def race(name: str, compiled: bool, all_ready: Any, turn: Any) -> dict[str, Any]:
    """Every row gets ready in a process of its own. Then they take turns on the GPU."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    try:
        graph, array = ROWS[name]()
        x, model = in_torch.tensor(array, "cuda"), oarlock.compile(graph, target="cuda")
        ours, rivals = torch.from_dlpack(model(x)).double(), contestants(graph, array, compiled)
        for engine, run in rivals:
            with turn if engine == "eager" else nullcontext():  # cuDNN times its algorithms at first use
                theirs = run(x).double()
            error = float((ours - theirs).norm() / theirs.norm())
            assert error <= TOLERANCES[array.dtype.name], (
                f"{name} differs from {engine} PyTorch by {error:.1e}"
            )
    finally:
        all_ready.wait()
    times: dict[str, float] = {}
    with turn:
        for engine, run in [("oarlock", model), *rivals] * 2:
            times[engine] = min(times.get(engine, np.inf), latency(partial(run, x)))
        steps = model.profile([x], runs=3)
    return {"times": times, "steps": steps, "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--eager-only", action="store_true", help="skip torch.compile, which takes minutes")
    parser.add_argument("--profile", action="store_true", help="also list our kernels")
    arguments = parser.parse_args()
    names, spawn = arguments.rows or list(ROWS), multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(names), spawn) as processes:
        options = dict(
            compiled=not arguments.eager_only, all_ready=manager.Barrier(len(names)), turn=manager.Lock()
        )
        results = dict(zip(names, processes.map(partial(race, **options), names)))

    bandwidth, console = copy_bytes_per_second(), Console(width=160)
    title = (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, copies at {bandwidth / 1e9:.0f} GB/s"
    )
    table = Table(
        "row", "Oarlock µs", "eager µs", "compiled µs", "ratio", "error", "our kernels", title=title
    )
    for name, result in results.items():
        (ours, *theirs), steps = result["times"].values(), result["steps"]
        seconds, flops = sum(step.seconds for step in steps), sum(step.work.flops for step in steps)
        share = sum(step.work.traffic_bytes for step in steps) / seconds / bandwidth
        rate = f"{share:.0%} of a copy" if name in MOVES_ONLY else f"{flops / seconds / 1e12:.1f} TFLOP/s"
        cells = [f"{t * 1e6:.0f}" for t in (ours, *theirs)] + ["-"] * arguments.eager_only
        table.add_row(
            name,
            *cells,
            f"{min(theirs) / ours:.2f}",
            f"{result['error']:.0e}",
            f"{seconds * 1e6:.0f} µs, {rate}",
        )
        for step in steps * arguments.profile:
            print(
                f"{name} {step.seconds * 1e6:7.1f} µs {step.tasks:6} blocks  {step.work.algorithm}:",
                step.work.name,
                *step.work.operands[:2],
            )
    console.print(table)


if __name__ == "__main__":
    main()
