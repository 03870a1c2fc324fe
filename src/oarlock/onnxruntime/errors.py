"""Oarlock's errors under the names by which programs catch ONNX Runtime's."""

from oarlock.errors import GraphError, InputError, ModelFileError, OarlockError, Unsupported

__all__ = [
    "EPFail",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]


class Fail(OarlockError):
    """Whatever has no class of its own."""


class EPFail(Fail):
    """Only for programs that name it: a provider that cannot be used gives way to the CPU."""


class RuntimeException(Fail):
    """Only for programs that name it: a run that fails raises `InvalidArgument`."""


class InvalidArgument(InputError):
    """The inputs, or the names of the outputs, do not fit the model."""


class NoSuchFile(ModelFileError):
    """There is nothing at the model's path."""


class InvalidProtobuf(ModelFileError):
    """The model is damaged, or is not ONNX."""


class InvalidGraph(GraphError):
    """An op's operands or attributes do not fit together."""


class NotImplemented(Unsupported):
    """The model or an option asks for something that Oarlock does not do."""


class BadValue(InvalidArgument, ValueError):
    """Where ONNX Runtime raises Python's ValueError."""


class BadUse(InvalidArgument, RuntimeError):
    """Where ONNX Runtime raises Python's RuntimeError."""


class BadType(InvalidArgument, TypeError):
    """Where ONNX Runtime raises Python's TypeError."""


class BadName(InvalidArgument, AttributeError):
    """Where ONNX Runtime raises Python's AttributeError."""


_KINDS: dict[type[OarlockError], type[OarlockError]] = {
    InputError: InvalidArgument,
    ModelFileError: InvalidProtobuf,
    GraphError: InvalidGraph,
    Unsupported: NotImplemented,
}


def renamed(error: OarlockError) -> OarlockError:
    kind = next((theirs for ours, theirs in _KINDS.items() if isinstance(error, ours)), Fail)
    return kind(error.message, error.hint, error.where)
