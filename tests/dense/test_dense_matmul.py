import numpy as np
import pytest

import oarlock
from oarlock import ops
from oarlock.backends.cpu.isa import host_isas
from oarlock.ir import BF16, F32, Graph, Symbol
from tests.dense.harness import check, small_integers

PRODUCTS = {  # the shapes of a and b
    "whole tiles": ((60, 8), (8, 64)),
    "one row over": ((61, 8), (8, 64)),
    "one lane short": ((12, 8), (8, 63)),
    "one row": ((1, 33), (33, 130)),
    "one column": ((37, 64), (64, 1)),
    "empty sum": ((5, 0), (0, 7)),
    "no rows": ((1, 0, 30), (30, 8)),
    "deeper than the cache": ((13, 9001), (9001, 40)),
    "leading axes are rows": ((2, 3, 7, 12), (12, 20)),
    "a row for each matrix": ((3, 1, 40), (3, 40, 21)),
    "batches": ((2, 3, 7, 12), (2, 3, 12, 20)),
    "broadcast batches": ((2, 1, 7, 12), (3, 12, 5)),
}


@pytest.mark.parametrize("isa", host_isas(), ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_weights_is_exact(name, isa, rng):
    a, b = (small_integers(rng, shape) for shape in PRODUCTS[name])
    check(lambda x: ops.relu(x @ b), [a], isa=isa, dynamic=range(a.ndim - 1) if b.ndim == 2 else ())


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_of_inputs_is_exact(name, rng):
    check(ops.matmul, [small_integers(rng, shape) for shape in PRODUCTS[name]])


@pytest.mark.parametrize("dtype", ["float64", "float16", "int32", "int64"])
def test_other_dtypes_are_exact(dtype, rng):
    check(ops.matmul, [small_integers(rng, shape, dtype) for shape in PRODUCTS["batches"]])


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (70, 5000)])
def test_every_size_may_be_known_only_at_run_time(shape, rng):
    check(lambda x: x @ ops.transpose(x, [1, 0]), [small_integers(rng, shape)], dynamic=[0, 1])


@pytest.mark.parametrize("isa", host_isas(), ids=str)
@pytest.mark.parametrize("missing", [0, 3])
def test_a_single_row_takes_one_tile_as_wide_as_the_registers(isa, missing, rng):
    width = (isa.registers - 2) * isa.lanes(F32)
    a, b = small_integers(rng, (1, 33)), small_integers(rng, (33, width - missing))
    check(lambda x: ops.relu(x @ b), [a], isa=isa, algorithm=f"tile 1x{width}")


@pytest.mark.parametrize("isa", host_isas(), ids=str)
@pytest.mark.parametrize("stored", ["bfloat16", "float16", "one weight in float32"])
def test_a_decoder_keeps_weights_in_16_bits_if_that_changes_none(stored, isa, rng):
    w = rng.standard_normal((260, 300)).astype(BF16 if stored == "bfloat16" else "float16").astype("float32")
    w[259, 7] = 1 + 2**-20 if stored.startswith("one") else 2**-20  # a float16 subnormal
    x, past = (ops.parameter(name, "float32", [Symbol(name), 260]) for name in ("x", "past"))
    gains = rng.uniform(1, 2, 260).astype("float32")  # folded in, they would fill every bit
    model = oarlock.compile(Graph([x, past], [x * gains @ ops.constant(w), ops.concat([past, x])]), isa=isa)
    for rows in 1, 21:
        arrays = [rng.standard_normal((rows, 260), np.float32), np.zeros((0, 260), np.float32)]
        np.testing.assert_allclose(model(*arrays)[0], arrays[0] * gains @ w.astype(float), atol=1e-4)
    is_narrow = any("16-bit weights" in timing.work.algorithm for timing in model.profile(arrays, runs=1))
    assert is_narrow == (stored == "bfloat16" or (stored == "float16" and isa.has_f16c))
