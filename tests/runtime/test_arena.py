"""Buffers that live at the same time never share a slot of the arena."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.ir import F32, Symbol, sizes
from oarlock.program import Buffer
from oarlock.program.arena import slots

H, W = Symbol("h"), Symbol("w")
COUNTS = [0, 7, 4096, H, W, H * W, 3 * H * (W // 2), sizes.maximum(H - 9, 1), sizes.minimum(H, W), W // H]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(COUNTS), st.integers(0, 9), st.integers(0, 4)), max_size=14))
def test_each_buffer_has_one_slot_to_itself_while_it_lives(buffers):
    lives = {Buffer(F32, count): (first, first + length) for count, first, length in buffers}
    found = slots(lives)
    assert sum(map(len, found)) == len(set(itertools.chain(*found))) == len(lives)
    for slot in found:
        for a, b in itertools.combinations(slot, 2):
            assert lives[a][1] < lives[b][0] or lives[b][1] < lives[a][0]


def test_a_chain_needs_room_for_two():
    assert len(slots({Buffer(F32, H * W): (step, step + 1) for step in range(50)})) == 2
