"""Buffers that live at the same time never overlap, whatever the sizes turn out to be."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.ir import F32, Symbol, sizes
from oarlock.program import Buffer
from oarlock.runtime.arena import lay_out
from oarlock.runtime.size_code import SizeCode

H, W = Symbol("h"), Symbol("w")
COUNTS = [0, 7, 4096, H, W, H * W, 3 * H * (W // 2), sizes.maximum(H - 9, 1), sizes.minimum(H, W), W // H]


def offsets_and_size(lives, values):
    code = SizeCode()
    offsets, total = lay_out(lives, code)
    numbers, (size_bytes,) = code.function([list(offsets.values()), [total]])(
        *map(values.get, code.parameters)
    )
    return dict(zip(offsets, numbers)), size_bytes


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(COUNTS), st.integers(0, 9), st.integers(0, 4)), max_size=14),
    st.integers(0, 2000),
    st.integers(0, 2000),
)
def test_live_buffers_are_aligned_and_apart(buffers, h, w):
    lives = {Buffer(F32, count): (first, first + length) for count, first, length in buffers}
    offsets, total = offsets_and_size(lives, {H: h, W: w})
    ends = {b: offsets[b] + sizes.substitute(b.size_bytes, {H: h, W: w}) for b in lives}
    assert all(offsets[b] % 64 == 0 and 0 <= offsets[b] <= ends[b] <= total for b in lives)
    for a, b in itertools.combinations(lives, 2):
        if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
            assert ends[a] <= offsets[b] or ends[b] <= offsets[a]


def test_a_chain_needs_room_for_two():
    lives = {Buffer(F32, H * W): (step, step + 1) for step in range(50)}
    assert offsets_and_size(lives, {H: 16, W: 1000})[1] == 2 * 64_000
