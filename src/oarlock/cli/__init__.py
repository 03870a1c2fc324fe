"""The `oarlock` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import oarlock
from oarlock.cli import check, execute, export, inspect, profile, quantize, run
from oarlock.cli.terminal import complain, print_json, say
from oarlock.errors import OarlockError

app = typer.Typer(
    help="Compile Paddle and ONNX models to machine code, run them, and look inside.",
    epilog="Exit status: 0 success, 1 a model or file was refused, 2 bad usage, 3 check found a difference.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run.run, run.bench, profile.profile, inspect.inspect, check.check, quantize.quantize):
    app.command()(command)
app.command()(export.export)
app.command("exec", context_settings=execute.SETTINGS)(execute.execute)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        say(f"oarlock {oarlock.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The options that come before a command."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. A user's mistake ends in a message, never in a traceback."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        app(arguments, prog_name="oarlock")
    except OarlockError as error:
        if "--json" in arguments:
            details = {"message": error.message, "where": error.where, "hint": error.hint}
            print_json({"error": type(error).__name__, **details})
        complain(f"{type(error).__name__}: {error}")
        sys.exit(1)
    except execute.Launch as launch:
        start = launch.start
    start()
    sys.exit(0)
