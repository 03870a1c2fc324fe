"""Sizes as straight-line Python, so that a new shape costs microseconds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from oarlock.ir.sizes import Binary, Expr, Size, Symbol, inner_first

_FORMULAS = {
    "add": "{} + {}",
    "floor_divide": "{0} // {1} if {1} else 0",
    "minimum": "min({}, {})",
    "maximum": "max({}, {})",
}
_LONGEST_SUM = 64  # Python's compiler recurses once for each `+`


class SizeCode:
    """A function of some symbols, being written. Its text holds only numbers and numbered variables."""

    def __init__(self) -> None:
        self.parameters: dict[Symbol, str] = {}
        self._sizes: dict[Expr, str] = {}
        self._variables: dict[str, str] = {}

    def let(self, formula: str) -> str:
        """The variable that holds a formula over earlier variables. Equal formulas share one."""
        return self._variables.setdefault(formula, f"v{len(self._variables)}")

    def __getitem__(self, size: Size) -> str:
        """A number or a variable that is equal to `size`."""
        if not isinstance(size, Expr):
            return str(int(size))
        if isinstance(size, Symbol):
            return self.parameters.setdefault(size, f"p{len(self.parameters)}")
        if size not in self._sizes:
            for atom in inner_first(size, self._sizes.__contains__):
                self._sizes[atom] = self.let(self._formula(atom))
            self._sizes[size] = self.let(self._formula(size))
        return self._sizes[size]

    def _formula(self, size: Expr) -> str:
        if isinstance(size, Binary):
            return _FORMULAS[size.function].format(self[size.left], self[size.right])
        terms = (
            [str(coefficient)] * (coefficient != 1 or not monomial) + [self[atom] for atom in monomial]
            for monomial, coefficient in size.terms.items()
        )
        products = [*map(" * ".join, terms)]
        return " + ".join(products) if len(products) <= _LONGEST_SUM else f"sum(({', '.join(products)}))"

    def function(self, results: Iterable[Sequence[str]]) -> Callable[..., Any]:
        """The function of `parameters` that returns these groups of numbers and variables as tuples."""
        groups = "".join(f"({''.join(f'{name},' for name in group)})," for group in results)
        body = [f"{variable} = {formula}" for formula, variable in self._variables.items()]
        lines = [f"def sizes({', '.join(self.parameters.values())}):", *body, f"return ({groups})"]
        scope: dict[str, Callable[..., Any]] = {}
        exec("\n ".join(lines), {"__builtins__": {"min": min, "max": max, "sum": sum}}, scope)
        return scope["sizes"]
