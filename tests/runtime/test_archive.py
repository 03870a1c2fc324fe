"""What is packed comes back the same."""

import pickle

import numpy as np
import pytest

from oarlock import frontends, ir, ops
from oarlock.driver.sources import GraphSource
from oarlock.ir import Symbol, sizes
from oarlock.program import archive
from oarlock.runtime.memory import address_of, join
from tests.runtime.models import UPSCALER, counting_loop, graph_of


def round_trip(thing):
    return archive.unpack(join(archive.pack(thing)))


ARRAYS = {
    "a scalar": np.array(3.5, "f"),
    "empty": np.zeros((0, 3), bool),
    "transposed": np.arange(6).reshape(2, 3).T,
    "broadcast": np.broadcast_to(np.float32(2), (5, 7)),
    "bfloat16": np.arange(3).astype(ir.BF16),
}


def test_arrays_come_back_aligned_and_read_only():
    for name, array in round_trip(ARRAYS).items():
        np.testing.assert_array_equal(array, ARRAYS[name], strict=True)
        assert not array.flags.writeable
        assert address_of(array) % 64 == 0 or not array.size


def test_sizes_keep_their_symbols_and_their_normal_form():
    h, w = Symbol("h", low=1), Symbol.unbounded("w")

    def formula(h, w):
        return sizes.minimum(w * (h // 3), 7) * w * h - 2 * sizes.maximum(w, h) + 1

    size, new_h, new_w = round_trip((formula(h, w), h, w))
    assert (new_h.interval, new_w.interval) == (h.interval, w.interval)
    for values in [(1, -5), (10, 2), (99, 100)]:
        assert sizes.substitute(size, dict(zip((new_h, new_w), values))) == formula(*values)


def deep():
    def chain(x):
        for _ in range(3000):
            x = -x
        return x

    return graph_of(chain, x=[None])


GRAPHS = {
    "a real model": lambda: frontends.read(frontends.locate(UPSCALER)),
    "a loop": counting_loop,
    "a resize": lambda: graph_of(lambda x: ops.resize(x, {0: 7}, ops.Interpolation("cubic")), x=[None]),
    "deeper than the stack": deep,
}


@pytest.mark.parametrize("case", GRAPHS)
def test_a_graph_pickles(case):
    graph = GRAPHS[case]()
    assert str(pickle.loads(pickle.dumps(GraphSource(graph))).graph) == str(graph)


def test_names_stay_text():
    hostile = {'"],["os:system","x"]': "\ud800\0", "oarlock.api:load": float("inf")}
    assert round_trip(hostile) == hostile


def test_nothing_foreign_is_packed():
    with pytest.raises(TypeError, match="function cannot be archived"):
        archive.pack((round_trip,))
