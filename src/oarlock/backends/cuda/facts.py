"""What a kernel's writer may ask about the sizes of the run at hand.

Kernels take sizes as arguments, but their tiles and vector widths should suit the shape. So a site's kernels
are written when a shape first needs them, and serve every later shape that gives the same rough answers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from oarlock.ir import Expr, Size, Symbol, sizes
from oarlock.ir.sizes import Atom

#: What each question, asked of a size, gave.
Answers: TypeAlias = dict[tuple[Callable[[int], int], Size], int]

_LARGEST_DIVISOR = 16


def power_of_two(n: float) -> int:
    """The least power of two that is not below `n`."""
    return 1 << max(math.ceil(n) - 1, 0).bit_length()


def _power_of_two_in(n: int) -> int:
    return math.gcd(n, _LARGEST_DIVISOR)


class Facts:
    """The values of a model's symbols, and a record of what has been asked about them."""

    def __init__(self, values: Mapping[Symbol, int]) -> None:
        self._values = values
        self._known: dict[Atom, Any] = dict(values.items())
        self.answers: Answers = {}

    def value(self, size: Size) -> int:
        """The exact value, which only the runtime may use."""
        return sizes.as_int(sizes.evaluate(size, self._known))

    def agrees_with(self, answers: Answers) -> bool:
        return all(question(self.value(size)) == answer for (question, size), answer in answers.items())

    def _ask(self, question: Callable[[int], int], size: Size) -> int:
        self.answers[question, size] = answer = question(self.value(size))
        return answer

    def about(self, size: Size) -> int:
        """A fixed size itself; any other rounded up to a power of two. Loop symbols count as 0."""
        if isinstance(size, Expr):
            size = sizes.substitute(size, dict.fromkeys(size.symbols - self._values.keys(), 0))
        return self._ask(power_of_two, size) if isinstance(size, Expr) else size

    def divisor(self, size: Size) -> int:
        """A power of two, at most 16, that divides `size` whatever its loop symbols are."""
        coefficients = sizes.coefficients(size, lambda atom: not atom.symbols <= self._values.keys())
        return min(self._ask(_power_of_two_in, coefficient) for coefficient in coefficients.values())
