"""`oarlock exec`."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from oarlock import integrations
from oarlock.api import require_options
from oarlock.cli import parameters as p
from oarlock.errors import OarlockError
from oarlock.integrations import on_import

#: Whatever follows the program's name is the program's own.
SETTINGS = {"allow_interspersed_args": False}


def execute(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="PROGRAM",
            help="A script, an installed command such as paddlex or, after -m, a module; then its arguments.",
        ),
    ],
    use_in: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PACKAGE", help=f"Any of {', '.join(integrations.HOSTS)}. The default is all that fit."
        ),
    ] = None,
    is_module: Annotated[bool, typer.Option("-m", help="The program is a module, as for python -m.")] = False,
    threads: Annotated[
        int | None, typer.Option(min=1, help="The default is the program's own setting.")
    ] = None,
    precision: p.Precision = "fp32",
    target: Annotated[
        str | None, typer.Option(metavar=p.TARGET_NAMES, help="The default is the program's own device.")
    ] = None,
    cache_bytes: Annotated[
        bool, typer.Option("--cache-bytes", help="Let models that are loaded from bytes be cached on disk.")
    ] = False,
) -> None:
    """Run an unchanged Python program with its models on Oarlock."""
    given = dict(threads=threads, precision=precision, target=target, cache_bytes=cache_bytes)
    options = {name: value for name, value in given.items() if value}
    require_options(options)
    for package in use_in or ():
        integrations.require_host(package)
    packages = use_in or integrations.hosts_that_fit()
    start = _as_module(words[0]) if is_module else _as_script(words[0]) or _as_command(words[0])
    on_import.arrange(packages, options)
    integrations.announce(packages)
    sys.argv[:] = words
    raise Launch(start)


class Launch(Exception):
    """Carries the program out of the command's own handling of errors, Ctrl-C and exit statuses."""

    def __init__(self, start: Callable[[], object]) -> None:
        self.start = start


def _look_first_in(folder: Path) -> None:
    """As Python does for the program that it starts. The first place was this command's."""
    if not sys.flags.safe_path:
        sys.path[0] = str(folder)


def _as_module(name: str) -> Callable[[], object]:
    _look_first_in(Path.cwd())
    if not (top := name.partition(".")[0]) or not find_spec(top):
        raise OarlockError(
            f"there is no module {name!r}", hint="install it in the environment that has Oarlock"
        )
    return partial(runpy.run_module, name, run_name="__main__", alter_sys=True)


def _as_script(name: str) -> Callable[[], object] | None:
    path = Path(name)
    if not (path.is_file() or (path / "__main__.py").is_file()):
        return None
    _look_first_in(path.resolve().parent if path.is_file() else path.resolve())
    return partial(runpy.run_path, name, run_name="__main__")


def _as_command(name: str) -> Callable[[], object]:
    commands = metadata.entry_points(group="console_scripts")
    if name not in commands.names:
        hint = "leave out `python`" if name.startswith("python") else ""
        raise OarlockError(f"{name} is neither a script nor a command of an installed Python package", hint)
    return lambda: sys.exit(commands[name].load()())
