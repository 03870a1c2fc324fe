"""Find the files of a model from a folder, a file or a prefix, without parsing them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Literal

from oarlock.errors import ModelFileError
from oarlock.frontends import external, skeleton
from oarlock.frontends.in_memory import Bytes, File, InMemory

Format = Literal["legacy", "pir", "onnx"]

#: Before Paddle 2 a model's files had no suffix, and each toolkit chose their names.
PROGRAM_NAMES = ("__model__", "model")
PARAMETER_NAMES = ("__params__", "params", "weights", "__variables__")
#: Where the Hugging Face Hub's repositories keep an export, beside variants such as model_q4.onnx.
ONNX_FOLDER, MAIN_ONNX = "onnx", "model.onnx"

_FORMATS: dict[str, Format] = {".pdmodel": "legacy", ".json": "pir", ".onnx": "onnx"}
_CHECKPOINTS = {".pdparams", ".pdopt", ".pdstates", ".pdema"}
_EXPORT_HINT = "export it for inference first, with paddle.jit.save or the suite's export tool"
_EXPECTED = "a .pdmodel, a .json with its .pdiparams, a __model__ or an .onnx file"

# How files begin, for those whose names say nothing.
_HEAD_BYTES = 512
_LEGACY = re.compile(rb"\x0a[\x80-\xff]*[\x00-\x7f]\x08\x00\x10\xff{9}\x01")  # block 0, whose parent is -1
_PIR = re.compile(rb'.*"base_code"', re.DOTALL)
_ONNX = re.compile(rb"\x08[\x01-\x7f]")  # its IR version
_RECORDS = re.compile(rb"\x00{16}[^\x00]\x00{3}\x08")  # a Paddle tensor's versions and description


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
            return [self.program, *_named_in(read_bytes(self.program), self.parameters)]
        return [self.program, self.parameters]


@dataclass(frozen=True)
class ModelBytes:
    """A model in memory. `parameters` is what Paddle's combined file would hold."""

    format: Format
    program: InMemory
    parameters: InMemory | None = None

    @classmethod
    def of(cls, program: Bytes, parameters: object = None) -> ModelBytes:
        """For ONNX, `parameters` may map the locations of external data to their bytes."""
        name, contents = "the model in memory", bytes(program)  # the caller may wipe a buffer afterwards
        format = _format_by(contents[:_HEAD_BYTES])
        if format == "legacy" and not _LEGACY.match(contents):
            _require_contents(InMemory(name, contents), contents[:_HEAD_BYTES])
            hint = "pass the contents of an .onnx, .pdmodel or .json file, decrypted and unpacked"
            raise ModelFileError(f"these {len(contents)} bytes do not begin as a model does", hint)
        if format == "onnx":
            data = {} if parameters is None else parameters
            if not (isinstance(data, Mapping) and all(isinstance(x, Bytes) for x in data.values())):
                raise ModelFileError(
                    "an ONNX model's `parameters` map each external file's name to its bytes"
                )
            neighbours = {location: InMemory(location, bytes(x)) for location, x in data.items()}
            return cls(format, InMemory(name, contents, neighbours))
        if not isinstance(parameters, Bytes | None):
            raise ModelFileError("the program is given as bytes, so its `parameters` must be too")
        weights = InMemory("the parameters in memory", bytes(parameters)) if parameters else None
        return cls(format, InMemory(name, contents), weights)

    @property
    def parts(self) -> list[InMemory]:
        return [self.program, *self.program.neighbours.values(), *filter(None, [self.parameters])]


def locate(path: str | os.PathLike[str], parameters: str | os.PathLike[str] | None = None) -> ModelFiles:
    """The model that `path` names: its folder, one of its files, or their common prefix.

    `parameters` names Paddle's parameter file when it is not the program's namesake.
    """
    try:
        program = _program_at(Path(path))
        format = _format_of(program)
        if format == "onnx":
            return ModelFiles(format, program)
        if parameters is None:
            return ModelFiles(format, program, _parameters_of(program))
        if not Path(parameters).exists():
            raise ModelFileError(f"the parameter file {parameters} does not exist")
        return ModelFiles(format, program, Path(parameters))
    except (OSError, ValueError) as error:
        raise ModelFileError(f"{path} cannot be read: {error}") from error


def holds_model(path: Path) -> bool:
    """Whether a program lies at `path`: as that file, with that prefix, or in that folder itself."""
    namesakes = [p for p in _files_in(path.parent) if path.name in (p.name, p.stem)]
    return bool(_programs(_files_in(path) if path.is_dir() else namesakes)) or path.is_file()


@contextmanager
def opened(path: File) -> Iterator[BufferedReader]:
    """A model file, unless it is one of the things that downloads leave instead."""
    try:
        with path.open("rb") as file:
            if not (head := file.peek(_HEAD_BYTES)[:_HEAD_BYTES]):
                raise ModelFileError(f"{path} is empty", hint="download or export it again")
            _require_contents(path, head)
            yield file
    except OSError as error:
        raise ModelFileError(f"{path} cannot be read: {error.strerror}") from error
    except MemoryError:
        raise ModelFileError(f"{path} does not fit in this process's memory") from None


def read_bytes(path: File) -> bytes:
    with opened(path) as file:
        return file.read()


def read_skeleton(model: File) -> bytes:
    with opened(model) as file:
        return skeleton.read(file)


def external_file(location: str, model: File) -> File:
    """The file of an ONNX model's external data, on the same terms."""
    if isinstance(model, InMemory):
        if location not in model.neighbours:
            hint = f"pass parameters={{{location!r}: its bytes}}, or load the model by its path"
            raise ModelFileError(f"the external data {location!r} is missing", hint)
        return model.neighbours[location]
    path = external.file_at(location, model)
    _require_contents(path, _head(path))
    return path


def _require_contents(path: File, head: bytes) -> None:
    head = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if head.startswith(b"version https://git-lfs"):
        raise ModelFileError(f"{path} is a Git LFS pointer, not the file itself", hint="run `git lfs pull`")
    if head.startswith((b"<!doctype html", b"<html", b"<head", b"<?xml")):
        raise ModelFileError(
            f"{path} is an HTML or XML page, not a model file",
            hint="the download saved a web page or an error; fetch the raw file",
        )


def _head(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(_HEAD_BYTES)
    return b""


def _suffix(path: Path) -> str:
    return path.suffix.lower()


def _format_of(program: Path) -> Format:
    return _FORMATS.get(_suffix(program)) or _format_by(_head(program))


def _format_by(head: bytes) -> Format:
    return "onnx" if _ONNX.match(head) else "pir" if _PIR.match(head) else "legacy"


def _program_at(path: Path) -> Path:
    if path.is_dir():
        neighbours = _files_in(path)
        if not holds_model(path) and (path / ONNX_FOLDER).is_dir():
            return _program_at(path / ONNX_FOLDER)
    elif not path.is_file():
        neighbours = [p for p in _files_in(path.parent) if p.stem == path.name]
        if not neighbours:
            raise ModelFileError(f"{path} does not exist", hint=f"name a folder or {_EXPECTED}")
    elif _suffix(path) == ".pdiparams" or path.name in PARAMETER_NAMES or _RECORDS.match(_head(path)):
        programs = [p for p in _programs(_files_in(path.parent)) if _suffix(p) != ".onnx"]
        neighbours = [p for p in programs if _parameters_of(p) == path]
    elif _suffix(path) in _CHECKPOINTS:
        neighbours = [path]
    elif _suffix(path) in {".zip", ".tar", ".gz", ".tgz"}:
        raise ModelFileError(f"{path} is an archive", hint="unpack it and name the folder")
    else:
        return path
    return _only_program(path, neighbours)


def _only_program(path: Path, files: list[Path]) -> Path:
    programs = _programs(files)
    if path / MAIN_ONNX in programs and all(re.fullmatch(r"model([_.-].*)?\.onnx", p.name) for p in programs):
        return path / MAIN_ONNX
    if len(programs) > 1:
        names = ", ".join(program.name for program in programs)
        raise ModelFileError(f"{path} holds several models: {names}", hint="name one of the files")
    if programs:
        return programs[0]
    if any(_suffix(file) in _CHECKPOINTS for file in files):
        raise ModelFileError(
            f"{path} is a training checkpoint: it has weights but no graph", hint=_EXPORT_HINT
        )
    raise ModelFileError(f"there is no model at {path}", hint=f"expected {_EXPECTED}")


def _programs(files: list[Path]) -> list[Path]:
    """Those that their names give away, or else those that begin like a program of Paddle 1."""
    weighted = {file.stem for file in files if _suffix(file) == ".pdiparams"}
    # Model folders hold other JSON too, such as config.json.
    pir = [p for p in files if _suffix(p) == ".json" and (p.stem in weighted or _PIR.match(_head(p)))]
    # A model that is saved in both of Paddle's formats is one model.
    legacy = [p for p in files if _suffix(p) == ".pdmodel" and p.stem not in (twin.stem for twin in pir)]
    others = [p for p in files if _suffix(p) == ".onnx" or p.name == "__model__"]
    named = sorted(pir + legacy + others)
    return named or [p for p in files if p.name in PROGRAM_NAMES or _LEGACY.match(_head(p))]


def _parameters_of(program: Path) -> Path | None:
    """Its namesake, or else a file that can be no other program's, or the folder if it has one for each."""
    for suffix in ".pdiparams", ".PDIPARAMS":
        if (namesake := program.with_name(program.stem + suffix)).is_file():
            return namesake
    files, has_suffix = _files_in(program.parent), _suffix(program) in _FORMATS
    rivals = [p for p in _programs(files) if p.stem != program.stem and _suffix(p) != ".onnx"]
    if has_suffix and rivals:
        return None
    for name in PARAMETER_NAMES:
        if program.with_name(name) in files:
            return program.with_name(name)
    unclaimed = (p for p in files if p.stem in (program.stem, *PARAMETER_NAMES) or _suffix(p) != ".pdiparams")
    records = {file for file in unclaimed if _RECORDS.match(_head(file))}
    if records and not records.isdisjoint(_named_in(read_bytes(program), program.parent)):
        return program.parent
    if len(records) == 1 and not rivals:
        return records.pop()
    return None if has_suffix else program.parent


def _files_in(folder: Path) -> list[Path]:
    """Hidden files, such as the `._name` twins that macOS archives carry, are no models."""
    if not folder.is_dir():
        return []
    return sorted(p for p in folder.iterdir() if p.is_file() and not p.name.startswith("."))


def _named_in(program: bytes, folder: Path, prefix: str = "") -> Iterator[Path]:
    """The files whose names occur in a program, and so may be its parameters. A name can have slashes."""
    for path in sorted(folder.iterdir()):
        if os.fsencode(name := prefix + path.name) in program:
            if path.is_dir():
                yield from _named_in(program, path, f"{name}/")
            elif path.is_file():
                yield path


def _external_data(model: Path) -> Iterator[Path]:
    for location in external.locations_in(read_skeleton(model)):
        with suppress(ModelFileError):  # reading the model refuses it, if the model needs it
            yield external.file_at(location, model)
