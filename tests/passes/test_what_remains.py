"""Named programs, each with the ops that the pipeline leaves of it."""

import numpy as np
import pytest

from oarlock import ops
from oarlock.testing import check_passes
from tests.passes.programs import program

pytestmark = pytest.mark.filterwarnings("error:.*keeps firing")

CASES = {}


def leaves(remaining):
    def register(build):
        CASES[build.__name__] = program(build), remaining.split()
        return build

    return register


def picture(m, channels=3, *spatial):
    return m.input(2, channels, *(spatial or (6, 8)), fixed=[1])


def norm(m, y):
    scale, bias, average, spread = (m.weight(y.shape[1]) for _ in range(4))
    return ops.batch_norm(y, scale, bias, average, spread + 2, 1e-5)


@leaves("transpose conv maximum conv add maximum transpose")
def residual_block(m):
    y = ops.relu(norm(m, m.layer(picture(m), 4, 3)))
    return ops.relu(y + norm(m, m.layer(y, 4, 3)))


@leaves("transpose conv pool conv_transpose concat conv transpose")
def u_net(m):
    y = m.layer(m.input(2, 3, 6, 8, fixed=range(4)), 4, 3)
    low = ops.conv(ops.pool(y, [2, 2], strides=[2, 2]), m.weight(4, 4, 2, 2), strides=[2, 2], transposed=True)
    return m.layer(ops.concat([y, low], 1), 2)


@leaves("transpose conv slice tanh slice sigmoid multiply reshape multiply conv transpose")
def masked_gated_unit_in_one_dimension(m):
    a, b = ops.split(m.layer(picture(m, 3, 9), 8, 3), 1, [4, 4])
    return m.layer(ops.tanh(a) * ops.sigmoid(b) * m.input(2, 1, 9, fixed=[]), 2)


@leaves("transpose conv reshape standardize reshape conv transpose")
def group_norm_between_convs(m):
    return m.layer(ops.group_norm(m.layer(picture(m), 8), m.weight(8), m.weight(8), 2, 1e-5), 4)


@leaves("transpose conv reshape standardize reshape conv transpose")
def group_norm_spelled_as_instance_norm(m):
    y = m.layer(picture(m), 8)
    return m.layer(ops.reshape(ops.standardize(ops.reshape(y, [y.shape[0], 2, -1]), 2, 1e-5), y.shape), 4)


@leaves("transpose conv maximum reshape transpose reshape conv transpose")
def channel_shuffle(m):
    return m.layer(ops.shuffle_channels(ops.relu(m.layer(picture(m), 6)), 2), 4)


@leaves("transpose add")
def a_transpose_is_not_traded_for_two(m):
    return ops.transpose(m.input(3, 5, fixed=[]), [1, 0]) + m.input(5, 3, fixed=[])


@leaves("transpose exp sin")
def a_transpose_is_not_copied_into_two_branches(m):
    y = ops.transpose(m.input(3, 5), [1, 0])
    return ops.exp(y), ops.sin(y)


@leaves("reshape multiply transpose")
def two_layouts_that_differ_only_in_ones_do_not_take_turns(m):
    a, b = ops.transpose(m.input(2, 3, 4, 1), [0, 3, 1, 2]), m.input(2, 1, 3, 4)
    y = ops.Elementwise("multiply")(a, b)  # the bare op takes free sizes to be equal
    return ops.transpose(y, [1, 3, 2, 0])


@leaves("transpose repeat")
def a_transpose_stays_on_the_smaller_tensor(m):
    return ops.repeat(ops.transpose(m.input(3, 5), [1, 0]), [2, 2])


@leaves("conv maximum minimum multiply add conv")
def hard_swish_between_affine_steps_is_three_instructions(m):
    return m.conv(ops.hard_swish(m.conv(m.input(2, 5, 4), 4) * 1.5 + 0.2) * -0.7 + 0.3, 4)


@leaves("add conv")
def the_mean_of_an_input_is_subtracted_as_written(m):
    return m.conv((m.input(2, 5, 4) - 0.3) / 0.7, 4)


@leaves("mat_mul tanh multiply add conv")
def an_addend_stays_before_zero_padding(m):
    return m.conv((m.hidden(2, 5, 4) + 0.3) * 0.7, 4, 3, pad=1)


@leaves("conv reduce conv sigmoid add multiply")
def a_gate_does_not_wait_for_the_wide_tensor(m):
    y = m.conv(m.input(2, 6, 4, fixed=[1, 2]), 32)
    return y + y * ops.sigmoid(m.conv(ops.mean(y, 1, keepdims=True), 32))


@leaves("conv conv")
def a_bottleneck_is_not_merged(m):
    return m.conv(m.conv(m.input(2, 50, 256), 16), 256)


@leaves("conv_transpose reshape repeat slice reshape repeat slice reshape")
def a_conv_of_an_upsampled_tensor(m):
    return m.conv(ops.repeat(m.input(1, 3, 4, 16), [1, 8, 8, 1]), 16, 3, pad=1)


@leaves("mat_mul standardize mat_mul add")
def layer_norm_in_primitives_before_a_dense_layer(m):
    x = m.input(2, 5, 8) @ m.weight(8, 8)
    centred = x - ops.mean(x, -1, keepdims=True)
    y = centred / ops.sqrt(ops.mean(centred**2, -1, keepdims=True) + 1e-5) * m.weight(8) + m.weight(8)
    return ops.reshape(ops.reshape(y, [-1, 8]) @ m.weight(8, 4) + m.weight(4), [*x.shape[:2], 4])


@leaves("multiply multiply")
def half_precision_keeps_its_roundings(m):
    return m.input(5, dtype="float16") * 0.001 * 1000


@leaves("multiply multiply")
def extreme_factors_are_not_merged(m):
    return m.feed(np.float32([1e-30, 3e-31])) * 1e30 * 1e30


@leaves("add conv")
def a_large_offset_is_removed_before_anything_else(m):
    return m.conv((m.feed(np.float32([[[80000.5], [80001.25]]]), [-1]) - 80000) * 0.3, 4)


@leaves("divide floor")
def a_quotient_that_is_rounded_down_stays_a_quotient(m):
    return ops.floor(m.feed(np.float32([41, 82, 164])) / 41)


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_what_remains(name, dynamic):
    make, remaining = CASES[name]
    check_passes(make(dynamic), remaining=remaining, compiled=False)
