"""The table of Paddle's ops: each mapper with the ways in which the two formats spell its op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from oarlock.errors import Unsupported
from oarlock.frontends.mapping import Function, Mapper, Registry
from oarlock.frontends.paddle.arguments import CONVERTERS
from oarlock.frontends.paddle.program import PIR_PREFIX

OPS = Registry("Paddle", CONVERTERS)

# Numbers and flags that only qualify another `fuse` attribute.
_QUALIFIERS = ("fuse_alpha", "fuse_beta", "fuse_bias", "fuse_brelu_threshold")


def _adds_maths(attribute: str, value: Any) -> bool:
    """Paddle skips the attributes that an op does not declare, except those that its optimiser fuses in."""
    neutral = [1] if attribute == "fused_output_scale" else [False, "", [], "identity"]
    return attribute.startswith("fuse") and attribute not in _QUALIFIERS and value not in neutral


@dataclass(frozen=True)
class Spelling(Mapper):
    """A mapper as one op of one format calls it."""

    operands: Sequence[str] = ()
    outputs: Sequence[str] = ()
    sources: Mapping[str, str] = field(default_factory=dict)

    def results(self, slots: Mapping[str, Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
        """The contents of the op's output slots, given those of its input slots."""
        names = {str(position): name for position, name in enumerate(self.operands)}
        inputs = {names.get(slot, slot): contents for slot, contents in slots.items()}
        given = {**attrs, **inputs}
        arguments = {}
        for parameter in self.parameters:
            spellings = [*self.sources.get(parameter, "").split(), parameter]
            found = [given.pop(name) for name in spellings if name in given]
            filled = [value for value in found if not isinstance(value, list) or value]
            arguments[parameter] = next(iter(filled or found), None)
        for name, value in given.items():
            if name in inputs and name not in self.ignores:
                raise Unsupported(f"its input {name} is not supported")
            if _adds_maths(name, value):
                raise Unsupported(f"its attribute {name}={value} is not supported")
        return dict(zip(self.outputs, self.apply((), arguments)))


def maps(
    legacy: str, pir: str = "", *, out: str = "Out", ignores: str = "", **sources: str
) -> Callable[[Function], Function]:
    """Register a mapper, whose parameters have the names and defaults of the legacy op.

    `legacy` lists op types, and `out` their output slots in the order of PIR's results. `pir` is
    "names(operands)", or several of those joined by semicolons; the operands are named as parameters.
    `sources` gives a parameter the other names under which it may arrive, the strongest first. `ignores`
    lists the inputs that change no result.
    """

    def register(function: Function) -> Function:
        def add(name: str, operands: Sequence[str], outputs: Sequence[str]) -> None:
            OPS.add(name, Spelling(function, CONVERTERS, ignores.split(), 0, operands, outputs, sources))

        for name in legacy.split():
            add(name, (), out.split())
        for signature in filter(None, pir.split(";")):
            names, operands = signature.replace(",", " ").rstrip(")").split("(")
            for name in names.split():
                qualified = name if "." in name else PIR_PREFIX + name
                add(qualified, operands.split(), [str(i) for i in range(len(out.split()))])
        return function

    return register


def listed_name(op_type: str) -> str:
    """PIR marks the in-place form of an op with an underscore, which means nothing for immutable values."""
    return op_type if OPS.has(op_type) or not op_type.startswith(PIR_PREFIX) else op_type.removesuffix("_")


def spelling_of(op_type: str) -> Spelling:
    mapper = OPS.find(listed_name(op_type))
    assert isinstance(mapper, Spelling)
    return mapper
