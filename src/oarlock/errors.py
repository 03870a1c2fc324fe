"""The errors that a user's file, graph or input can cause."""

from collections.abc import Iterable
from typing import Any, Self

#: What the interpreter and the evaluator both say.
UNEVEN_TRIPS = "a loop's trips emit values of different shapes, which cannot be stacked"
#: What `load` and an exported library both say. The first takes a kernel's name.
BAD_INDEX = "an index is out of range in {}"
NEGATIVE_SIZE = "these inputs make a tensor's size negative"


class OarlockError(Exception):
    """Says where it happened, what is wrong, and what to do next."""

    def __init__(self, message: str, hint: str = "", where: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.where = where

    def __str__(self) -> str:
        lines = (self.where, self.message, self.hint and f"hint: {self.hint}")
        return "\n  ".join(line for line in lines if line)

    def copy(self) -> Self:
        """The same error, without the traceback and all that its frames hold."""
        twin = type(self).__new__(type(self), *self.args)
        twin.__dict__.update(self.__dict__)
        return twin


def closest(name: str, choices: Iterable[str]) -> str:
    """The hint for a name that is none of the choices."""
    from difflib import get_close_matches

    choices = list(choices)
    matches = get_close_matches(name, choices, 1)
    return f"did you mean {matches[0]}?" if matches else f"choose from {', '.join(choices)}"


class ModelFileError(OarlockError):
    """A model file is missing, damaged or not what its name says."""


class Unsupported(OarlockError):
    """The model is valid, but asks for something that Oarlock does not do."""


class GraphError(OarlockError):
    """An op was given operands or attributes that do not fit together."""


class InputError(OarlockError):
    """The arrays passed to a model do not fit it."""


class NeedsValues(Unsupported):
    """A graph's structure depends on the contents of these inputs: read it again with them as constants."""

    def __init__(self, names: tuple[str, ...], where: str = "") -> None:
        super().__init__(f"the graph's structure depends on the values of {', '.join(names)}", where=where)
        self.names = names
        # What the file declares, which the importer fills in: the `TensorType` of each name, in order.
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}
        self.metadata: dict[str, str] = {}
        self.state: tuple[Any, ...] = ()  # as a graph's
        self.signature: Any = None  # likewise
