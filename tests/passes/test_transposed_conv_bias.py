"""Paddle's conv2d_transpose followed by elementwise_add: one op if the addend is a bias, and right always."""

import itertools

import numpy as np
import pytest

import oarlock
from oarlock import passes
from oarlock.ir import interpret
from oarlock.testing import OpConfig, ProgramConfig, TensorConfig, check_passes, remaining_ops, scan

SPACE = dict(
    data_format=["NCHW", "NHWC"],
    groups=[1, 2, 4, 8],
    strides=[[1, 1], [2, 2], [1, 2]],
    dilations=[[1, 1], [2, 2], [1, 2]],
    padding_algorithm=["EXPLICIT", "SAME", "VALID"],
    paddings=[[0, 3], [1, 2, 3, 4]],
    batch=[1, 2, 3, 4],
)
#: Tensors are channels-last inside, so a channels-first program keeps a transpose at each end.
FUSED = {"NCHW": ["transpose", "conv_transpose", "transpose"], "NHWC": ["conv_transpose"]}


def uniform(shape, **options):
    return TensorConfig(data_gen=lambda: np.random.default_rng(shape).random(shape, np.float32), **options)


def biased(data_format="NCHW", groups=1, batch=1, side=64, axis=None, addend=None, **attrs):
    channels_first = data_format == "NCHW"
    attrs = dict(data_format=data_format, groups=groups, is_test=True, **attrs)
    axis = axis or (1 if channels_first else 3)
    shape = [batch, 16, side, side] if channels_first else [batch, side, side, 16]
    return ProgramConfig(
        ops=[
            OpConfig("conv2d_transpose", {"Input": ["x"], "Filter": ["w"]}, {"Output": ["y"]}, attrs),
            OpConfig("elementwise_add", {"X": ["y"], "Y": ["b"]}, {"Out": ["z"]}, {"axis": axis}),
        ],
        weights={"w": uniform([16, 16, 3, 3]), "b": uniform(addend or [16 * groups])},
        inputs={"x": uniform(shape, dynamic=[0])},
        outputs=["z"],
    )


def fused(data_format, **_):
    return FUSED[data_format]


def points(**narrowed):
    space = {**SPACE, **narrowed}
    return [dict(zip(space, values)) for values in itertools.product(*space.values())]


def test_every_point_of_the_space_fuses():
    for point in points(batch=[1], side=[8]):  # the batch is a run-time size
        assert remaining_ops(passes.optimize(biased(**point).build()[0])) == fused(**point), point


def test_a_compiled_sample_of_the_space_is_right():
    scan(
        biased,
        SPACE,
        ["fold_addend_after_conv"],
        remaining=fused,
        tolerance=1e-5,
        examples=12,
        least_valid=12,
    )


@pytest.mark.slow
@pytest.mark.parametrize("data_format", SPACE["data_format"])
@pytest.mark.parametrize("groups", SPACE["groups"])
def test_the_whole_compiled_space_is_right_in_every_element(data_format, groups):
    for point in points(data_format=[data_format], groups=[groups], batch=[4]):
        graph, (x,) = biased(**point).build()
        model, (expected,) = oarlock.compile(graph), interpret(graph, [x], precise=True)
        for batch in SPACE["batch"]:
            np.testing.assert_allclose(model(x[:batch]), expected[:batch], 1e-5, 1e-5, err_msg=str(point))


ADDENDS = {  # every axis but the batch has 16 elements, so each addend fits wherever it is put
    "along the width, channels first": ("NCHW", 3, [16], False),
    "along the height, channels last": ("NHWC", 1, [16], False),
    "along the last axis, channels first": ("NCHW", -1, [16], False),
    "along the last axis, channels last": ("NHWC", -1, [16], True),
    "a bias of full rank": ("NCHW", -1, [1, 16, 1, 1], True),
    "the same shape, channels last": ("NHWC", -1, [1, 16, 1, 1], False),
}


@pytest.mark.parametrize("name", ADDENDS)
def test_an_addend_fuses_only_if_it_varies_along_the_channels_alone(name):
    data_format, axis, addend, is_bias = ADDENDS[name]
    remaining = list(FUSED[data_format])
    if not is_bias:
        remaining.insert(remaining.index("conv_transpose") + 1, "add")
    check_passes(biased(data_format, side=14, axis=axis, addend=addend), remaining=remaining, tolerance=1e-5)
