"""`load` and `compile`: the two ways to a `Model`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from oarlock.backends.cpu.isa import Isa
from oarlock.driver.assembling import Progress
from oarlock.driver.options import Options
from oarlock.driver.sources import FileSource, GraphSource
from oarlock.driver.variants import Variants
from oarlock.errors import ModelFileError, OarlockError
from oarlock.frontends import locate
from oarlock.ir import Graph
from oarlock.runtime.model import Model

_HUB = "hf://"


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    precision: str = "fp32",
    target: str = "cpu",
    *,
    parameters: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Model:
    """Compiles a Paddle or ONNX model: its folder, one of its files, or "hf://owner/repo[@revision][/file]".

    `threads` defaults to every core that the process may use. `parameters` names Paddle's parameter file
    if it is not the program's namesake. `progress` hears (kernels compiled, kernels to compile).
    """
    options = Options(threads, precision, target)
    return Model(Variants(FileSource.of(locate(local_path(path), parameters)), options, progress))


def compile(
    graph: Graph,
    threads: int | None = None,
    precision: str = "fp32",
    target: str = "cpu",
    *,
    isa: Isa | None = None,
    passes: Iterable[str] | None = None,
    progress: Progress | None = None,
) -> Model:
    """Compiles a graph, with the options of `load`.

    Tests may choose the `isa`, and name the only rules that may fire. With `passes=[]` no pass runs.
    """
    if not isinstance(graph, Graph):
        hint = "pass what NetBuilder.build returns, or use `load` for a file"
        raise OarlockError(f"compile takes a graph, not a {type(graph).__name__}", hint)
    options = Options(threads, precision, target, isa, None if passes is None else tuple(passes))
    return Model(Variants(GraphSource(graph), options, progress))


def local_path(path: str | os.PathLike[str]) -> Path:
    """`path` itself, or where the hub's client has put the files that it names."""
    if isinstance(path, str) and path.startswith(_HUB):
        from oarlock.driver.hub import download

        return download(path.removeprefix(_HUB))
    if not isinstance(path, str | os.PathLike):
        raise ModelFileError(f"a model's path must be a string or a Path, not a {type(path).__name__}")
    return Path(path)
