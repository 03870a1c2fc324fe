"""What a model accepts as input, and what it says of the rest."""

import ml_dtypes
import numpy as np
import pytest

import oarlock
from oarlock import ir, ops
from oarlock.errors import InputError
from oarlock.runtime.ports import Port
from tests.runtime.models import affine, graph_of

X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(scope="module")
def model():
    return affine()


class Capsule:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Interface:
    def __init__(self, array):
        self.__array_interface__ = array.__array_interface__


class Convertible:
    def __init__(self, array):
        self.__array__ = array.__array__


SHARED = {"dlpack": Capsule, "array interface": Interface, "__array__": Convertible, "buffer": memoryview}
FORMS = SHARED | {
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "misaligned": lambda x: np.ndarray(x.shape, x.dtype, b"?" + x.tobytes(), offset=1),
    "subclass": lambda x: x.view(np.recarray),
    "lists of integers": lambda x: x.astype(int).tolist(),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_input_may_come_in_any_form(form, model):
    np.testing.assert_array_equal(model(FORMS[form](X)), X * 2 + 1, strict=True)


@pytest.mark.parametrize("form", SHARED)
def test_foreign_arrays_are_not_copied(form, model):
    assert np.shares_memory(model.inputs[0].accept(SHARED[form](X)), X)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "<u2", ">u2"])
def test_bfloat16_may_come_as_bits(dtype):
    model = oarlock.compile(graph_of(lambda x: ops.cast(x, ir.F32), x=("bfloat16", [4, 3])))
    halves = X.astype(ml_dtypes.bfloat16)
    given = halves if dtype is ml_dtypes.bfloat16 else halves.view(np.uint16).astype(dtype)
    np.testing.assert_array_equal(model(given), X)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_tensors_are_not_copied(dtype):
    import torch

    tensor = torch.tensor(X, dtype=getattr(torch, dtype))
    array = Port("x", (4, 3), ir.as_dtype(dtype)).accept(tensor)
    assert array.ctypes.data == tensor.data_ptr()
    np.testing.assert_array_equal(array.astype("f"), X)


MISFITS = {
    "a wrong name": ({"y": X}, "no input 'y'; input 'x' is missing.*takes x: float32\\[rows, 3\\]"),
    "a name too many": ({"x": X, "y": X}, "no input 'y'"),
    "too many in order": ([X, X], "2 inputs were given instead of 1"),
    "a bare array": (X, "takes a dict"),
    "a wrong rank": ({"x": X[0]}, "rank is 1 instead of 2"),
    "a wrong size": ({"x": X.T}, "not \\[3, 4\\]: axis 1 must be 3"),
    "a wrong dtype": ({"x": X.astype("d")}, "must be float32, not float64"),
    "bits of another type": ({"x": X.astype("u2")}, "must be float32, not uint16"),
    "None": ({"x": None}, "must be float32, not object"),
    "text": ({"x": "picture.png"}, "must be float32, not str"),
    "ragged lists": ({"x": [[1, 2, 3], [4]]}, "cannot be read as an array"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_an_input_that_does_not_fit_is_refused(case, model):
    feeds, message = MISFITS[case]
    with pytest.raises(InputError, match=f"(?s){message}"):
        model.run(feeds)


def test_python_numbers_are_never_truncated():
    port = Port("ids", (1,), ir.I32)
    for misfit in ([1.5], [2**40]):
        with pytest.raises(InputError):
            port.accept(misfit)


def test_inputs_must_agree_on_a_named_size():
    model = oarlock.compile(graph_of(lambda a, b: a + b, a=["n"], b=["n"]))
    with pytest.raises(InputError, match="'b'.*axis 0 must be 3, as n is elsewhere"):
        model(X[0], X[:, 0])


def test_a_length_that_is_a_formula_is_checked_as_a_number():
    x = ops.parameter("x", "float32", [ir.Symbol("n"), 3])
    y = ops.parameter("y", "float32", [2 * x.shape[0], 3])
    model = oarlock.compile(ir.Graph([x, y], [-x, -y]))
    with pytest.raises(InputError, match="axis 0 must be 8$"):
        model(X, X)
    with pytest.raises(InputError, match="axis 1 must be 3$"):
        model(X, np.ones((8, 2), np.float32))


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": 1.5}, {"precision": "int3"}, {"target": "tpu"}]
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(oarlock.OarlockError, match=f"{next(iter(options))} must be"):
        affine(**options)


def test_ports_describe_the_model(model):
    assert model.inputs == (Port("x", ("rows", 3), ir.F32),)
    assert model.outputs[0].shape == ("rows", 3)
