"""Symbolic sizes mean what plain integers mean, and what is proved of them is true."""

import math
import operator
import random

import pytest

from oarlock.ir import Expr, Symbol, ravel, sizes, unravel

n, h, w = Symbol("n"), Symbol("h", 1), Symbol("w", 1)
offset = Symbol.unbounded("offset")
i, j = Symbol("i", limit=h), Symbol("j", limit=4)
k = Symbol("k", limit=(h * w + 2) // 3)

OPERATIONS = [
    (operator.add, operator.add),
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.floor_div, operator.floordiv),
    (sizes.floor_div, operator.floordiv),
    (lambda a, b: a - b * sizes.floor_div(a, b), operator.mod),
    (sizes.minimum, min),
    (sizes.maximum, max),
]


def random_point(draw):
    """Loop indices are often at an end of their range, where proofs go wrong."""
    point = {n: draw.randrange(6), h: draw.randrange(1, 12), w: draw.randrange(1, 40)}
    point[offset] = draw.randrange(-9, 10)
    for index in (i, j, k):
        limit = sizes.substitute(index.limit, point)
        point[index] = draw.choice([0, limit - 1, draw.randrange(limit)])
    return point


def random_formula(draw, depth):
    """A size, and the function that gives its value from plain integers."""
    if not depth or draw.random() < 0.15:
        leaf = draw.choice([n, h, h, w, offset, i, i, j, k, -3, -1, 1, 2, 2, 3, 4, 8])
        return leaf, lambda point: point.get(leaf, leaf)
    symbolic, plain = draw.choice(OPERATIONS)
    (a, left), (b, right) = random_formula(draw, depth - 1), random_formula(draw, draw.randrange(depth))
    return symbolic(a, b), lambda point: plain(left(point), right(point))


def samples(seed, count):
    """Sizes, each with a point and its value there. Points at which it divides by zero are left out."""
    draw = random.Random(seed)
    for _ in range(count):
        size, formula = random_formula(draw, draw.randrange(1, 5))
        values = []
        for point in (random_point(draw) for _ in range(8)):
            try:
                values.append((point, formula(point)))
            except ZeroDivisionError:
                continue
        yield size, values


@pytest.mark.parametrize("count", [1000, pytest.param(40_000, marks=pytest.mark.slow)])
def test_a_size_has_the_value_of_its_formula_and_the_bounds_proved_of_it(count):
    proofs = 0
    for size, values in samples(count, count):
        low, high = sizes.interval(size)
        claims = [
            (sign, bound)
            for sign in (1, -1)
            for bound in (0, 1, h, -h + 1, -h * w)
            if sizes.is_nonnegative(sign * size - bound)
        ]
        proofs += len(claims) * isinstance(size, Expr)
        for point, value in values:
            assert sizes.substitute(size, point) == value, (size, point)
            assert low <= value <= high, (size, point)
            for sign, bound in claims:
                assert sign * value >= sizes.substitute(bound, point), (size, sign, bound, point)
    assert proofs > count / 4


def test_substituting_in_two_steps_is_substituting_in_one():
    for size, values in samples(1, 300):
        for point, value in values[:2]:
            partly = sizes.substitute(size, {h: point[h], i: point[i], offset: point[offset]})
            assert sizes.substitute(partly, point) == value, (size, point)


def test_equal_sizes_hash_alike():
    assert len({(h + w) * (h - w), h * h - w * w, (h - w) * h + w * (h - w)}) == 1


IDENTITIES = {
    "a multiple divides out": ((6 * h + 3) // 3, 2 * h + 1),
    "two halvings are a quartering": (((h + 1) // 2 + 1) // 2, (h + 3) // 4),
    "a symbolic factor divides out": (n * h * w // (h * w), n),
    "a digit is below its base": ((n * h + i) // h, n),
    "a digit is the remainder": ((n * h + i) % h, i),
    "digits join up again": (k // w * w + k % w, k),
    "a lane does not change the vector": ((4 * k + j) // 8, k // 2),
    "a loop index is below its limit": (sizes.minimum(i, h - 1), i),
    "a length is not negative": (sizes.maximum(n, 0), n),
    "what cancels is a plain int": (h + 2 - h, 2),
    "division by zero is zero": (sizes.floor_div(h, 0), 0),
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_the_normal_form_knows(name):
    size, expected = IDENTITIES[name]
    assert size == expected
    assert isinstance(size, int) == isinstance(expected, int)


PROOFS = {
    "half is no more than the whole": (h - h // 2, True),
    "rounding up loses nothing": (sizes.ceil_div(h, 4) * 4 - h, True),
    "a remainder is below the divisor": (w - 1 - k % w, True),
    "a strided index stays inside": (h * w - 1 - 3 * k, True),
    "a minimum is below either side": (w - sizes.minimum(h, w), True),
    "a batch may be empty": (n - 1, False),
    "a number read from data may be negative": (offset, False),
    "unrelated sizes have no order": (h - w, False),
}


@pytest.mark.parametrize("name", PROOFS)
def test_is_nonnegative(name):
    size, expected = PROOFS[name]
    assert sizes.is_nonnegative(size) is expected


def test_linear_in_splits_off_a_slope():
    assert sizes.linear_in(3 * i * w + h + i, i) == (3 * w + 1, h)
    assert sizes.linear_in(i * i, i) is None
    assert sizes.linear_in(i + i // 2, i) is None


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4), (3, 1, 2)])
def test_unravel_inverts_ravel(shape):
    assert [ravel(unravel(p, shape), shape) for p in range(math.prod(shape))] == list(range(math.prod(shape)))


def test_unravel_inverts_ravel_symbolically():
    assert unravel(ravel((n, i, j), (n + 1, h, 4)), (n + 1, h, 4)) == (n, i, j)
