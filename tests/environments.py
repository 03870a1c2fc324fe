"""New virtual environments, for tests of what a user installs."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]


def run(*command, **options):
    """What a command prints, when nothing of this checkout is on its path."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        command, env=variables, stdout=subprocess.PIPE, text=True, check=True, **options
    ).stdout


def environment(folder, python=sys.executable):
    """The interpreter of a new, empty environment."""
    run(python, "-m", "venv", folder)
    return folder / ("bin/python" if os.name == "posix" else "Scripts/python.exe")


def pip_install(python, *requirements):
    run(python, "-m", "pip", "install", "--quiet", "--quiet", "--no-compile", *requirements)
