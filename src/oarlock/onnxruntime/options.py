"""The options of a session and of a run. Most tune ONNX Runtime's internals, and are only remembered."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from copy import copy
from numbers import Integral
from typing import Any, NoReturn

from oarlock.errors import closest
from oarlock.onnxruntime import errors


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    """The options are the class's attributes. Each takes values like its default."""

    logid = ""
    log_severity_level = -1
    log_verbosity_level = 0
    _entries: dict[str, str]

    def __init__(self) -> None:
        vars(self)["_entries"] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self)
        default = getattr(kind, name, None)
        if not isinstance(default, int | str):
            if kind.__module__ != __name__:  # a subclass may have attributes of its own
                return super().__setattr__(name, value)
            known = (x for x in dir(kind) if x[0] != "_" and not callable(getattr(kind, x)))
            raise errors.BadName(f"{kind.__name__} has no option {name!r}", closest(name, known))
        try:
            return super().__setattr__(name, _like(default, value))
        except (TypeError, ValueError):
            raise errors.BadType(f"{name} takes {type(default).__name__}, not {value!r}") from None

    def _add_entry(self, key: str, value: str) -> None:
        if not (isinstance(key, str) and isinstance(value, str)):
            raise errors.BadType(f"an entry's key and value are strings, not {key!r} and {value!r}")
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise errors.BadUse(f"this {type(self).__name__} has no entry {key!r}")
        return self._entries[key]


def _like(default: int | str, value: Any) -> int | str:
    if isinstance(default, str):
        return str(os.fspath(value))
    if isinstance(value, str) or (type(default) is int and not isinstance(value, Integral)):
        raise TypeError
    return type(default)(value if isinstance(default, bool) else int(value))


class SessionOptions(_Options):
    intra_op_num_threads = inter_op_num_threads = 0
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    use_deterministic_compute = enable_profiling = False
    profile_file_prefix = "onnxruntime_profile_"
    optimized_model_filepath = ""
    _lengths: dict[str, int]
    _external_data: dict[str, bytes]

    def __init__(self) -> None:
        super().__init__()
        vars(self).update(_lengths={}, _external_data={})

    add_session_config_entry, get_session_config_entry = _Options._add_entry, _Options._entry

    def add_free_dimension_override_by_name(self, name: str, length: int) -> None:
        """The session then describes axes of that name by the length. Its code takes any."""
        self._lengths[name] = length

    def add_free_dimension_override_by_denotation(self, denotation: str, length: int) -> None:
        """Has no effect: the code takes any length."""

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._external_data[name] = memoryview(buffer).cast("B")[:length].tobytes()

    def register_custom_ops_library(self, path: str) -> None:
        """The library is not loaded. A model that uses one of its ops is refused, with the op's name."""

    def has_providers(self) -> bool:
        return False

    def add_initializer(self, *arguments: Any) -> NoReturn:
        raise errors.NotImplemented("a session cannot replace a model's weights", "put them in the model")

    add_external_initializers = add_initializer


class RunOptions(_Options):
    terminate = only_execute_path_to_fetches = False

    add_run_config_entry, get_run_config_entry = _Options._add_entry, _Options._entry


def adopted(given: Any) -> SessionOptions:
    """A session's own copy of its options, which may be ONNX Runtime's if they were made before `use_in`."""
    options = SessionOptions()
    if isinstance(given, SessionOptions):
        vars(options).update({name: copy(value) for name, value in vars(given).items()})
    elif hasattr(given, "intra_op_num_threads"):
        for name in dir(options):
            if name[0] != "_" and not callable(value := getattr(given, name, getattr(options, name))):
                setattr(options, name, value)
    elif given is not None:
        raise errors.BadType(f"sess_options takes SessionOptions, not a {type(given).__name__}")
    if options.enable_profiling:
        raise errors.NotImplemented(
            "enable_profiling asks for ONNX Runtime's profiler", "use `oarlock profile`"
        )
    if options.optimized_model_filepath:
        hint = "leave it out: compiled models are cached by themselves"
        raise errors.NotImplemented(
            "optimized_model_filepath asks for a file that Oarlock does not write", hint
        )
    return options
