"""What the front ends share: mappers whose signature is their schema, and errors that say where."""

from __future__ import annotations

import inspect
import types
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, TypeVar, get_args

from oarlock import ir, ops
from oarlock.errors import ModelFileError, NeedsValues, Unsupported
from oarlock.ir.caching import cached_property
from oarlock.ir.graph import ancestors

#: What Python itself raises when arithmetic meets a stride of 0, or a list that is too short.
BAD_ARGUMENT_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
#: Limits on what a file may ask for: the axes of a tensor, and the parts of a split or of a list of sizes.
MOST_AXES, MOST_PARTS = 32, 1 << 12

Function = TypeVar("Function", bound=Callable[..., Any])
#: For a parameter's annotation, what turns the file's argument into that type.
Converters = Mapping[Any, Callable[[Any], Any]]


@dataclass(frozen=True)
class Mapper:
    """A function that expresses one op of a file format in our ops.

    Its positional parameters are the op's operands and its keyword-only ones the attributes,
    with the format's own names and defaults.
    """

    function: Callable[..., Any]
    converters: Converters = field(default_factory=dict)
    ignores: Collection[str] = ()
    since: int = 0

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function, eval_str=True).parameters

    def apply(self, operands: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """The op's results. An argument that is None counts as left out."""
        by_name = {name: value for name, value in named.items() if name not in self.ignores}
        waiting = list(operands)
        args, kwargs = [], {}
        for name, parameter in self.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += waiting
                waiting = []
            elif parameter.kind is parameter.VAR_KEYWORD:
                kwargs.update(by_name)
                by_name = {}
            elif parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[name] = self._argument(parameter, by_name.pop(name, None))
            else:
                given = waiting.pop(0) if waiting else None
                args.append(self._argument(parameter, by_name.pop(name, given)))
        if any(operand is not None for operand in waiting):
            raise ModelFileError(f"{len(operands)} inputs are given, but the op takes {len(args)}")
        if by_name:
            raise Unsupported(f"unknown to this op: {', '.join(sorted(by_name))}")
        results = self.function(*args, **kwargs)
        return results if isinstance(results, tuple) else (results,)

    def _argument(self, parameter: inspect.Parameter, given: Any) -> Any:
        if given is None:
            if parameter.default is parameter.empty:
                raise ModelFileError(f"{parameter.name} is required but missing")
            return parameter.default
        convert = self.converters.get(_without_none(parameter.annotation))
        return convert(given) if convert else given


def _without_none(annotation: Any) -> Any:
    """`T` for `T | None`; any other annotation as it is."""
    if not isinstance(annotation, types.UnionType):
        return annotation
    return reduce(or_, (member for member in get_args(annotation) if member is not types.NoneType))


class Registry:
    """The mappers of one format, by op name and by the version from which each applies."""

    def __init__(self, format: str, converters: Converters | None = None) -> None:
        self.format = format
        self.converters = converters or {}
        self._mappers: dict[str, list[Mapper]] = {}

    def maps(
        self, *names: str, since: int = 0, ignores: Collection[str] = ()
    ) -> Callable[[Function], Function]:
        """Register the decorated function; `ignores` names attributes that change no result."""

        def register(function: Function) -> Function:
            for name in names:
                self.add(name, Mapper(function, self.converters, ignores, since))
            return function

        return register

    def add(self, name: str, mapper: Mapper) -> None:
        versions = self._mappers.setdefault(name, [])
        assert all(other.since != mapper.since for other in versions), f"{name} is mapped twice"
        versions.append(mapper)
        versions.sort(key=lambda other: -other.since)

    def names(self) -> list[str]:
        return sorted(self._mappers)

    def has(self, name: str, version: int = 0) -> bool:
        return any(mapper.since <= version for mapper in self._mappers.get(name, ()))

    def find(self, name: str, version: int = 0) -> Mapper:
        """The newest mapper of `name` that applies at `version`."""
        self.require([(name, version)])
        return next(mapper for mapper in self._mappers[name] if mapper.since <= version)

    def require(self, used: Iterable[tuple[str, int]], where: str = "") -> None:
        """Raise one error that lists every (name, version) in `used` that has no mapper."""
        missing = Counter(name for name, version in used if not self.has(name, version))
        if missing:
            listed = ", ".join(
                name if uses == 1 else f"{name} ({uses} uses)" for name, uses in sorted(missing.items())
            )
            hint = "docs/operators.md lists the ops that it has"
            raise Unsupported(f"{self.format} ops that Oarlock does not have: {listed}", hint, where)


@contextmanager
def located(where: str) -> Iterator[None]:
    """Give the nodes made and the errors raised inside their place in the file; the innermost place wins.

    Attributes reach the mappers' arithmetic as they are, so Python's own errors are the file's fault too.
    """
    with ir.located(where):
        try:
            yield
        except BAD_ARGUMENT_ERRORS as error:
            raise ModelFileError(f"it is malformed ({type(error).__name__}: {error})") from error
        except (MemoryError, RecursionError) as error:
            raise ModelFileError("it is too large or too deeply nested for this process") from error


def contents_of(x: ir.Value) -> ir.Array:
    """The numbers in a tensor that decides the graph's structure, such as an axis."""
    contents = ops.known(x)
    if contents is not None and contents.dtype != object:
        return contents
    if names := tuple(node.op.label for node in ancestors([x]) if isinstance(node.op, ir.Input)):
        raise NeedsValues(names)
    raise Unsupported(f"{x.type} is worked out at run time, but must be known when the model is loaded")
