"""What every method of the builder does first: it checks its tensors, and signs its nodes and errors."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from oarlock.errors import GraphError
from oarlock.frontends.mapping import BAD_ARGUMENT_ERRORS
from oarlock.ir import DType, Value, is_float, located, require
from oarlock.ops import keeps

Methods = TypeVar("Methods", bound=type)


def signed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose nodes and errors say that they come from the builder's method `name`."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        with located(f"NetBuilder.{name}"):
            for parameter, given in arguments.items():
                if signature.parameters[parameter].annotation is Value:
                    require_value(given, parameter)
            try:
                return function(*args, **kwargs)
            except BAD_ARGUMENT_ERRORS as error:
                listed = ", ".join(f"{key}={given!r}" for key, given in arguments.items() if key != "self")
                raise GraphError(f"it cannot take {listed} ({error})") from error

    return method


def signing(methods: Methods) -> Methods:
    """Applies `signed` to all the public methods of a class."""
    for name, member in list(vars(methods).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(methods, name, signed(name, member))
    return methods


def require_value(given: object, what: str) -> None:
    require(
        isinstance(given, Value),
        f"{what} must be a value of the graph, not {type(given).__name__}",
        "make one with create_input or constant",
    )


def require_floats(x: Value, result: str) -> None:
    require(
        is_float(x.dtype), f"{result} has fractions, which {x.dtype} cannot hold", "cast the tensor first"
    )


def require_held(dtype: DType, *given: object) -> None:
    """Refuses numbers that would be truncated, wrap around, overflow or vanish as elements of `dtype`."""
    for numbers in given:
        if not isinstance(numbers, Value) and not keeps(dtype, numbers):
            raise GraphError(f"{dtype} cannot hold {numbers}", "choose another dtype, or cast to it")
