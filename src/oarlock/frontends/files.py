"""Find the files of a model from a folder, a file or a prefix, without parsing them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oarlock.errors import ModelFileError

Format = Literal["legacy", "pir", "onnx"]

_FORMATS: dict[str, Format] = {".pdmodel": "legacy", ".json": "pir", ".onnx": "onnx"}
_CHECKPOINTS = {".pdparams", ".pdopt", ".pdstates", ".pdema"}
_EXPORT_HINT = "export it for inference first, with paddle.jit.save or the suite's export tool"
_EXPECTED = "a .pdmodel, a .json with its .pdiparams, a __model__ or an .onnx file"

# The wire form of ONNX's external-data entry {key: "location", value: <length><path>}.
_EXTERNAL_DATA = re.compile(rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x7f])")


@dataclass(frozen=True)
class ModelFiles:
    """Where a model is kept.

    `parameters` is Paddle's combined file, a folder with one file a parameter, or None when the
    program has no such companion.
    """

    format: Format
    program: Path
    parameters: Path | None = None

    @property
    def paths(self) -> list[Path]:
        """Every file on whose contents the model may depend."""
        if self.format == "onnx":
            return [self.program, *_external_data(self.program)]
        if self.parameters is None:
            return [self.program]
        if self.parameters.is_dir():
            return [self.program, *(p for p in _files_in(self.parameters) if p != self.program)]
        return [self.program, self.parameters]


def locate(path: str | os.PathLike[str], parameters: str | os.PathLike[str] | None = None) -> ModelFiles:
    """The model that `path` names: its folder, one of its files, or their common prefix.

    `parameters` names Paddle's parameter file when it is not the program's namesake.
    """
    try:
        program = _program_at(Path(path))
        format = _FORMATS.get(program.suffix.lower(), "legacy")
        if format == "onnx":
            return ModelFiles(format, program)
        if parameters is None:
            return ModelFiles(format, program, _parameters_of(program))
        if not Path(parameters).exists():
            raise ModelFileError(f"the parameter file {parameters} does not exist")
        return ModelFiles(format, program, Path(parameters))
    except (OSError, ValueError) as error:
        raise ModelFileError(f"{path} cannot be read: {error}") from error


def read_bytes(path: Path) -> bytes:
    """The contents of a model file, unless it is one of the things that downloads leave instead."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelFileError(f"{path} cannot be read: {error.strerror}") from error
    except MemoryError:
        raise ModelFileError(f"{path} does not fit in this process's memory") from None
    head = data[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not data:
        raise ModelFileError(f"{path} is empty", hint="download or export it again")
    if head.startswith(b"version https://git-lfs"):
        raise ModelFileError(f"{path} is a Git LFS pointer, not the file itself", hint="run `git lfs pull`")
    if head.startswith((b"<!doctype html", b"<html", b"<head", b"<?xml")):
        raise ModelFileError(
            f"{path} is an HTML or XML page, not a model file",
            hint="the download saved a web page or an error; fetch the raw file",
        )
    return data


def _program_at(path: Path) -> Path:
    if path.is_dir():
        neighbours = _files_in(path)
    elif not path.is_file():
        neighbours = [p for p in _files_in(path.parent) if p.stem == path.name]
        if not neighbours:
            raise ModelFileError(f"{path} does not exist", hint=f"name a folder or {_EXPECTED}")
    elif path.suffix in _CHECKPOINTS:
        neighbours = [path]
    elif path.suffix == ".pdiparams":
        neighbours = [p for p in _files_in(path.parent) if p.stem == path.stem]
    elif path.name == "__params__":
        neighbours = _files_in(path.parent)
    elif path.suffix.lower() in {".zip", ".tar", ".gz", ".tgz"}:
        raise ModelFileError(f"{path} is an archive", hint="unpack it and name the folder")
    else:
        return path
    return _only_program(path, neighbours)


def _only_program(path: Path, files: list[Path]) -> Path:
    programs = [file for file in files if _is_program(file)]
    # A model that is saved in both of Paddle's formats is one model.
    programs = [p for p in programs if p.suffix != ".pdmodel" or p.with_suffix(".json") not in programs]
    if len(programs) > 1:
        names = ", ".join(program.name for program in programs)
        raise ModelFileError(f"{path} holds several models: {names}", hint="name one of the files")
    if programs:
        return programs[0]
    if any(file.suffix in _CHECKPOINTS for file in files):
        raise ModelFileError(
            f"{path} is a training checkpoint: it has weights but no graph", hint=_EXPORT_HINT
        )
    raise ModelFileError(f"there is no model at {path}", hint=f"expected {_EXPECTED}")


def _is_program(file: Path) -> bool:
    if file.suffix != ".json":
        return file.suffix.lower() in _FORMATS or file.name == "__model__"
    if file.with_suffix(".pdiparams").exists():
        return True
    with file.open("rb") as stream:  # model folders hold other JSON too, such as config.json
        return b'"base_code"' in stream.read(256)


def _parameters_of(program: Path) -> Path | None:
    names = [f"{program.stem}.pdiparams"]
    if program.suffix not in _FORMATS:
        names += ["__params__", "params"]
    for name in names:
        if program.with_name(name).is_file():
            return program.with_name(name)
    return None if program.suffix in _FORMATS else program.parent


def _files_in(folder: Path) -> list[Path]:
    """Hidden files, such as the `._name` twins that macOS archives carry, are no models."""
    if not folder.is_dir():
        return []
    return sorted(p for p in folder.iterdir() if p.is_file() and not p.name.startswith("."))


def _external_data(model: Path) -> list[Path]:
    """The files inside an ONNX model's folder that it names as holding its tensors."""
    data = read_bytes(model)
    names = set()
    for match in _EXTERNAL_DATA.finditer(data):
        length = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(match[1]))
        names.add(data[match.end() : match.end() + length].decode(errors="replace"))
    relative = [name for name in names if not Path(name).anchor and ".." not in Path(name).parts]
    paths = sorted(model.parent / name for name in relative)
    return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 (Path.is_file raises on long names)
