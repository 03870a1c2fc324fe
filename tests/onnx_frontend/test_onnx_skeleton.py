"""Large tensors bypass protobuf, wherever in the file they are."""

import io

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from oarlock import frontends, ir
from oarlock.errors import ModelFileError
from oarlock.frontends import skeleton

W = np.arange(30_000, dtype="f").reshape(100, 300)
Y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, W.shape)
CONSTANT = helper.make_node("Constant", [], ["y"], value=numpy_helper.from_array(W))
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]


def model_of(nodes, initializers=(), functions=()):
    graph = helper.make_graph(nodes, "g", [], [Y], initializers)
    return helper.make_model(graph, opset_imports=OPSETS, functions=functions)


def in_branch():
    branch = helper.make_graph([CONSTANT], "branch", [], [Y])
    node = helper.make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch)
    return model_of([node], [numpy_helper.from_array(np.array(True), "flag")])


PLACES = {
    "an initializer": lambda: model_of(
        [helper.make_node("Identity", ["w"], ["y"])], [numpy_helper.from_array(W, "w")]
    ),
    "a constant": lambda: model_of([CONSTANT]),
    "a branch": in_branch,
    "a function": lambda: model_of(
        [helper.make_node("F", [], ["y"], domain="own")],
        functions=[helper.make_function("own", "F", [], ["y"], [CONSTANT], OPSETS)],
    ),
}


def read(contents, folder):
    (folder / "m.onnx").write_bytes(contents)
    return ir.interpret(frontends.read(frontends.locate(folder / "m.onnx")), [])[0]


@pytest.mark.parametrize("place", PLACES)
def test_a_large_tensor_is_left_in_the_file_and_read_from_there(place, tmp_path):
    contents = PLACES[place]().SerializeToString()
    assert len(skeleton.read(io.BytesIO(contents))) < 1000
    np.testing.assert_array_equal(read(contents, tmp_path), W)


def test_a_file_that_ends_within_a_tensor_is_refused(tmp_path):
    with pytest.raises(ModelFileError, match="cut off"):
        read(model_of([CONSTANT]).SerializeToString()[:100_000], tmp_path)


@pytest.mark.parametrize("place", ["0,999999999", "-8,120000", "8,16", "nowhere"])
def test_a_forged_place_is_refused(place, tmp_path):
    tensor = onnx.TensorProto(name="y", data_type=onnx.TensorProto.FLOAT, dims=W.shape)
    tensor.external_data.add(key=skeleton.LEFT_IN_FILE, value=place)
    with pytest.raises(ModelFileError, match="cannot be read"):
        read(model_of([], [tensor]).SerializeToString(), tmp_path)
