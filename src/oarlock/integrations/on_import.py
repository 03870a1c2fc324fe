"""Plugs into packages as a program imports them, here and in its child processes.

A program may set things up before it imports a package, and most of its children never import one.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from oarlock.integrations import HOSTS, plug_in

_VARIABLE = "OARLOCK_USE_IN"


def arrange(packages: Iterable[str], options: dict[str, Any]) -> None:
    os.environ[_VARIABLE] = json.dumps([list(packages), options])
    folders = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    follow_parent()


def follow_parent() -> None:
    packages, options = json.loads(os.environ.get(_VARIABLE) or "[[], {}]")
    for package in dict.fromkeys(HOSTS[package].plug for package in packages):
        if package not in sys.modules and find_spec(package):
            sys.meta_path.insert(0, _AfterImport(package, partial(plug_in, package, options)))
        elif package in sys.modules or not HOSTS[package].oldest:
            plug_in(package, options)


class _AfterImport:
    """A finder that leaves the finding to the others, and calls `then` once the module has run."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = [x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in others)), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:  # an archive has one loader for all its modules
                    self._then()

            vars(spec.loader)["exec_module"] = exec_module
        return spec
