"""The operations that have one right answer give it, on the edge values of every dtype."""

import numpy as np
import pytest

from oarlock import lang
from oarlock.backends import llvm
from oarlock.backends.cpu.isa import ISAS, host_isa, host_isas
from oarlock.lang.elementwise import FUNCTIONS
from oarlock.object_files import undefined_symbols
from tests.lang.harness import apply, run, write

INTEGERS = [lang.i8, lang.u8, lang.i16, lang.u16, lang.i32, lang.u32, lang.i64, lang.u64]
DTYPES = [lang.boolean, *INTEGERS, lang.f16, lang.bf16, lang.f32, lang.f64]
WIDTHS = {"scalar": (host_isas()[-1], 1), **{str(isa): (isa, isa.lanes()) for isa in host_isas()}}


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        near = [0, 1, 2, 3, 7, 11, info.bits - 1, info.bits, info.max - 1, info.max]
        return np.array(near + ([-1, -2, -4, -7, info.min] if info.min else []), dtype)
    magnitudes = [0, 1e-40, 0.1, 0.5, 1, 1.5, 2.5, 7, 127.9, 256, 65520, 2**31, 2**63, 2e19, 3e38, np.inf]
    with np.errstate(over="ignore"):
        return np.array([np.nan, *magnitudes, *np.negative(magnitudes)]).astype(dtype)


def exactly(function):
    """A function of Python integers, wrapped to the dtype of its operands."""

    def oracle(*arrays):
        bits = 8 * arrays[0].itemsize
        results = [function(*map(int, row), bits) % 2**bits for row in zip(*arrays, strict=True)]
        return np.array(results, np.uint64).astype(arrays[0].dtype)

    return oracle


def divide(a, b):
    return a / b if a.dtype.kind == "f" else np.floor_divide(a - np.fmod(a, b), b)


SAME_AS_NUMPY = {
    "add multiply maximum minimum abs equal not_equal less less_equal": "biuf",
    "subtract negative sign floor_divide mod fmod floor ceil trunc": "iuf",
    "bitwise_and bitwise_or bitwise_xor bitwise_not": "biu",
    "left_shift right_shift": "iu",
    "sqrt rint": "f",
}
ORACLES = {  # name: the oracle, its operand count and the dtype kinds it takes
    name: (getattr(np, name), getattr(np, name).nin, kinds)
    for names, kinds in SAME_AS_NUMPY.items()
    for name in names.split()
} | {
    "divide": (divide, 2, "iuf"),
    "power": (exactly(lambda x, y, bits: pow(x, abs(y), 2**bits) * (y >= 0 or abs(x) == 1)), 2, "iu"),
    "clz": (exactly(lambda x, bits: bits - (x % 2**bits).bit_length()), 1, "iu"),
    "popcount": (exactly(lambda x, bits: (x % 2**bits).bit_count()), 1, "iu"),
}


def check_together(cases, isa, lanes, *inputs):
    """Runs every case (name: function and expected array) in one kernel, which is far quicker."""
    size = len(inputs[0])
    padded = [np.resize(x, size + lanes) for x in inputs]
    outputs = [np.empty(size + lanes, expected.dtype) for _, expected in cases.values()]

    def body(*pointers):
        with lang.loop(0, size, lanes) as i:
            operands = [x.load(i, lanes) for x in pointers[: len(inputs)]]
            for (function, _), out in zip(cases.values(), pointers[len(inputs) :], strict=True):
                result = function(*operands)
                assert result.dtype == out.dtype
                out.store(i, result)

    run(body, isa, *padded, *outputs)
    for (name, (_, expected)), actual in zip(cases.items(), outputs, strict=True):
        comparable = np.float32 if expected.dtype == lang.bf16 else expected.dtype
        np.testing.assert_array_equal(actual[:size].astype(comparable), expected.astype(comparable), name)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", [lang.boolean, *INTEGERS, lang.f32, lang.f64], ids=str)
def test_exact_functions(dtype, width):
    a, b = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))
    with np.errstate(all="ignore"):
        cases = {
            name: (lambda *xs, name=name, n=count: FUNCTIONS[name](*xs[:n]), oracle(*(a, b)[:count]))
            for name, (oracle, count, kinds) in ORACLES.items()
            if dtype.kind in kinds
        }
    cases["where"] = (lambda a, b: FUNCTIONS["where"](a < b, b, a), np.where(a < b, b, a))
    check_together(cases, *WIDTHS[width], a, b)


@pytest.mark.parametrize("dtype", [lang.i8, lang.u32, lang.i64, lang.f32], ids=str)
@pytest.mark.parametrize("name", [name for name, (_, count, _) in ORACLES.items() if count == 2])
def test_folding_a_constant_operand_changes_nothing(name, dtype):
    oracle, _, kinds = ORACLES[name]
    x, cases = edges(dtype), {}
    for c in x[[0, 1, 2, 3, -1]] if dtype.kind in kinds else []:
        full, constant = np.full_like(x, c), lang.const(c.item(), dtype)
        with np.errstate(all="ignore"):
            cases[f"x, {c}"] = (lambda x, c=constant: FUNCTIONS[name](x + 1, c), oracle(x + 1, full))
            cases[f"{c}, x"] = (lambda x, c=constant: FUNCTIONS[name](c, x), oracle(full, x))
            cases[f"{c}, {c}"] = (lambda x, c=constant: FUNCTIONS[name](c, c), oracle(full, full))
    check_together(cases, host_isa(), 1, x)


def saturating_cast(x, dtype):
    if dtype.kind not in "iu" or x.dtype.kind in "iub":
        return x.astype(dtype)
    info = np.iinfo(dtype)
    return np.array(
        [0 if np.isnan(v) else int(min(max(v, info.min), info.max)) for v in map(float, x)], dtype
    )


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(source, width):
    x = edges(source)
    with np.errstate(all="ignore"):
        cases = {str(to): (lambda x, to=to: lang.cast(x, to), saturating_cast(x, to)) for to in DTYPES}
    check_together(cases, *WIDTHS[width], x)


@pytest.mark.parametrize("isa", host_isas(), ids=str)
@pytest.mark.parametrize("half", [lang.f16, lang.bf16], ids=str)
def test_every_half_widens_exactly_and_every_tie_rounds_to_even(half, isa):
    halves = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        narrow = apply(lambda x: lang.cast(x, half), isa, x, dtype=half)
        np.testing.assert_array_equal(narrow.astype(np.float32), x.astype(half).astype(np.float32))
    np.testing.assert_array_equal(apply(lang.widened, isa, halves, dtype=np.float32), wide)


def test_float64_to_float16_rounds_once():
    x = 1 + 2.0**-11 + np.array([-(2.0**-40), 0, 2.0**-40])
    narrow = apply(lambda x: lang.cast(x, lang.f16), host_isa(), x, dtype=lang.f16)
    assert narrow.tolist() == [1, 1, 1 + 2.0**-10]


@pytest.mark.parametrize("isa", ISAS.values(), ids=str)
def test_no_function_needs_a_helper_on_any_instruction_set(isa):
    def body(x):
        for k, name in enumerate(["exp", "power", "sin", "mod", "rint", "floor", "maximum"]):
            operands = [x.load(0, 4), x.load(4, 4)][: 2 if name in ("power", "mod", "maximum") else 1]
            x.view(lang.f16).store(4 * k, FUNCTIONS[name](*operands))
            x.view(lang.bf16).store(4 * k, x.view(lang.f16).load(0, 4))

    code = llvm.compile_object(write(body, isa, np.zeros(1, np.float32)), isa)
    assert undefined_symbols(code) == set()


@pytest.mark.skipif(not host_isas()[0].has_bf16_dot, reason="the processor has no bf16 dot product")
def test_products_of_bfloat16_pairs():
    n = host_isas()[0].lanes()

    def body(x, out):
        pairs = lang.bitcast(lang.concat([lang.cast(x.load(at, n), lang.bf16) for at in (0, n)]), lang.u32)
        out.store(0, lang.dot_pairs(pairs, pairs, lang.const(1, lang.f32, n)))

    x, out = np.arange(254, 254 + 2 * n, dtype=np.float32), np.empty(n, np.float32)
    run(body, host_isas()[0], x, out)
    np.testing.assert_array_equal(out, 1 + (x.astype(lang.bf16).astype(np.float32) ** 2).reshape(n, 2).sum(1))
