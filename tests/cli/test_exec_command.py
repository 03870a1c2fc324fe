"""`oarlock exec` starts a program as Python would, with Oarlock under it and under its children."""

import json
import os
import subprocess
import sys

import pytest

from tests.cli.support import oarlock

PROGRAM = """
import json, multiprocessing, os, sys

def engine():
    import onnxruntime
    return onnxruntime.InferenceSession.__module__.partition(".")[0], getattr(sys, "is_customised", False)

def main():
    import neighbour
    facts = {"arguments": sys.argv[1:], "was imported": "onnxruntime" in sys.modules, "engine": engine()}
    if "--child" in sys.argv:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            facts["engine"] = pool.apply(engine)
    print(json.dumps(facts))
    return 7

if __name__ == "__main__":
    sys.exit(main())
"""
WAYS = {  # the command's own words, and the program's
    "a script, and its child": ("--use-in onnxruntime tools/job.py", "--child --threads 9 -m --json --help"),
    "a module": ("--use-in onnxruntime --threads 1 -m job", "-- a"),
    "an installed command": ("job-command", "--serve"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_program_runs_on_oarlock(way, tmp_path):
    files = {
        "tools/job.py": PROGRAM,
        "tools/neighbour.py": "",
        "site/sitecustomize.py": "import sys; sys.is_customised = True",
        "tools/job-1.dist-info/METADATA": "Name: job\nVersion: 1",
        "tools/job-1.dist-info/entry_points.txt": "[console_scripts]\njob-command = job:main",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    own, arguments = (words.split() for words in WAYS[way])
    folders = filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])
    done = subprocess.run(
        [sys.executable, "-m", "oarlock", "exec", *own, *arguments],
        cwd=tmp_path if "tools/job.py" in own else tmp_path / "tools",
        env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == {
        "arguments": arguments,
        "was imported": False,
        "engine": ["oarlock", True],
    }
    (line,) = done.stderr.splitlines()
    assert line.startswith("Oarlock runs the models of")


def test_a_programs_own_use_in_wins(tmp_path):
    (tmp_path / "job.py").write_text(
        "import oarlock\noarlock.use_in('onnxruntime', threads=2)\n"
        "print(oarlock.onnxruntime.session.OVERRIDES)"
    )
    command = [sys.executable, "-m", "oarlock", "exec", "--threads", "1", tmp_path / "job.py"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "{'threads': 2}\n"


MISTAKES = {  # the words after `exec`, the exit status, and part of the message
    "no program": ("", 2, "Missing argument"),
    "no such script": ("absent.py", 1, "neither a script nor a command"),
    "no such module": ("-m absent", 1, "no module 'absent'"),
    "Python itself": ("python job.py", 1, "leave out `python`"),
    "a mistyped package": ("--use-in onxruntime job.py", 1, "did you mean onnxruntime?"),
    "a mistyped option": ("--thread 2 job.py", 2, "--threads"),
    "options that do not go together": ("--target cuda --precision bf16 job.py", 1, "for the CPU only"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_starts_nothing(mistake, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    words, status, message = MISTAKES[mistake]
    result = oarlock(capsys, "exec", *words.split())
    assert result.status == status
    assert message in result.err
