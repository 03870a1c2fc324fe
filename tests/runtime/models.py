"""The small models that the runtime's tests share, and a way to run a check in a process of its own."""

import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import oarlock
from oarlock import ir, ops

REPOSITORY = Path(__file__).parents[2]
UPSCALER = REPOSITORY / "examples/upscaler"


def graph_of(function, **shapes):
    """The graph of a function of named inputs. Each is a float32 shape, or a pair of dtype and shape."""
    builder = oarlock.NetBuilder()
    typed = {
        name: shape if isinstance(shape, tuple) else ("float32", shape) for name, shape in shapes.items()
    }
    return builder.build(function(*(builder.create_input(*type_, name) for name, type_ in typed.items())))


def affine(**options):
    """2x + 1 on rows of three."""
    return oarlock.compile(graph_of(lambda x: x * 2 + 1, x=["rows", 3]), **options)


def network_graph():
    """Several launches over temporaries, with a sum across the whole picture."""
    rng = np.random.default_rng(0)
    first, second = (ops.constant(rng.normal(size=s).astype("f")) for s in [(8, 3, 3, 3), (2, 8, 1, 1)])

    def network(x):
        hidden = ops.relu(ops.conv(x, first, pads=[(1, 1)] * 2))
        return ops.conv(hidden * ops.global_pool(hidden, average=True, channels_last=False), second)

    return graph_of(network, x=[None, 3, None, None])


def picture(height, width, batch=1):
    return np.random.default_rng(height * width).random((batch, 3, height, width), np.float32)


def counting_loop():
    """Counts up from zero until it passes its input, which for NaN is never."""

    def count(limit):
        return ops.while_loop(lambda i: ~(i > limit), lambda i: [i + 1], [ops.constant(0, ir.F32)])

    return graph_of(count, limit=[])


def resident_bytes():
    import psutil

    return psutil.Process().memory_info().rss


def command_for(function, *arguments, python=(sys.executable,)):
    """Calls a function in a new interpreter, where all that this module defines is at hand."""
    call = f"{function.__name__}(*{arguments!r})"
    code = f"from tests.runtime.models import *\n{textwrap.dedent(inspect.getsource(function))}\n{call}"
    return [*python, "-c", code]


def in_new_process(function, *arguments, python=(sys.executable,), timeout=120, status=0, **environment):
    """What the function prints. It must end, and with this exit status."""
    done = subprocess.run(
        command_for(function, *arguments, python=python),
        cwd=REPOSITORY,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == status, done.stderr[-4000:]
    return done.stdout.strip()
