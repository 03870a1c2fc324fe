"""What every method of the builder does first: it checks its tensors, and signs its nodes and errors."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from oarlock.errors import GraphError
from oarlock.frontends.mapping import BAD_ARGUMENT_ERRORS
from oarlock.ir import Value, located, require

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
