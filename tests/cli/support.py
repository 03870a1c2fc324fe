"""Runs the command in this process, and saves small ONNX models for it."""

import json
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx.parser
import pytest

from oarlock.cli import main

UPSCALER = Path(__file__).parents[2] / "examples" / "upscaler"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


def oarlock(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main([str(argument) for argument in arguments])
    return Outcome(end.value.code, *capsys.readouterr())


def parse_model(graph):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18, "acme" : 1]> {graph}')


def save_model(folder, graph):
    """A model written in ONNX's text syntax."""
    onnx.save(parse_model(graph), folder / "model.onnx")
    return folder / "model.onnx"
