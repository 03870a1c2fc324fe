"""The instruction sets that multiply integers in different ways, and random codes."""

from dataclasses import replace

import numpy as np
import pytest

from oarlock import ops
from oarlock.backends.cpu.isa import AVX512, NEON, host_isas

_VIEWS = {
    "mirrored": lambda x: ops.flip(x, [-2]),
    "upside down": lambda x: ops.flip(x, [-3]),
    "one column, repeated": lambda x: ops.broadcast_to(ops.slice_axis(x, 2, 0, 1), x.shape),
    "one column": lambda x: ops.slice_axis(x, 2, 3, 4),
    "on its side": lambda x: ops.transpose(x, [0, 2, 1, 3]),
    "every other pixel": lambda x: ops.slice_axis(x, 2, 0, None, 2),
}
on_every_view = pytest.mark.parametrize("view", _VIEWS.values(), ids=_VIEWS)


def _without_extensions(isa):
    plain = {known.name: known for known in (AVX512, NEON)}.get(isa.name)
    if plain and isa.has_byte_dot:
        yield replace(plain, name=f"plain {isa.name}", triple=isa.triple)


ISAS = [*host_isas(), *_without_extensions(host_isas()[0])]
on_every_isa = pytest.mark.parametrize("isa", ISAS, ids=str)


def in_turn(table):
    """Each row runs on the widest instruction set and on one other. On the rest it is a slow test."""
    rows = [
        pytest.param(name, isa, id=f"{name}-{isa}", marks=() if j in (0, i % len(ISAS)) else pytest.mark.slow)
        for i, name in enumerate(table)
        for j, isa in enumerate(ISAS)
    ]
    return pytest.mark.parametrize(("name", "isa"), rows)


def codes(rng, shape, dtype="uint8"):
    """Half of them are at the ends of their range, where an instruction that saturates would show."""
    ends = np.iinfo(dtype)
    drawn = rng.integers(ends.min, ends.max, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.5, drawn, rng.choice([ends.min, ends.max], shape)).astype(dtype)
