"""A model's inputs from the command line's words, and its outputs into files."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from oarlock.cli.pictures import Normalisation, read_picture, write_picture
from oarlock.errors import InputError, OarlockError
from oarlock.ir import BF16, Array, fits, is_float, is_integer
from oarlock.runtime.ports import Port

#: What stands in for a size that neither the model nor the user fixes. The first axis gets 1.
USUAL_SIZE = 224
_SHAPE = re.compile(r"[0-9]{1,12}(x[0-9]{1,12})*")


@contextmanager
def blaming(path: Path, action: str) -> Iterator[None]:
    """Turn what NumPy and Pillow raise for a bad file into an error that names it."""
    try:
        yield
    except OarlockError:
        raise
    except Exception as error:  # their decoders pass on whatever zlib, zipfile or tokenize raise
        raise InputError(f"{path} cannot be {action}: {getattr(error, 'strerror', None) or error}") from error


def read_inputs(
    words: Sequence[str], inputs: Sequence[Port], normalisation: Normalisation
) -> dict[str, Array]:
    """Each word is `[NAME=]SOURCE`: a .npy file, a picture, a shape such as 1x3x64x64, or a .npz of named
    arrays. A source without a name goes to the first input that no word names.
    """
    ports = {port.name: port for port in inputs}
    feeds: dict[str, Array] = {}
    unnamed = []
    for word in words:
        name, equals, source = word.partition("=")
        if equals and not Path(word).exists():
            if name not in ports:
                raise InputError(f"the model has no input {name!r}", hint=f"it takes {', '.join(ports)}")
            feeds[name] = _read(source, ports[name], normalisation)
        elif word.lower().endswith(".npz"):
            arrays = _read_numpy(Path(word))
            if set(arrays) <= set(ports):
                feeds |= {name: _converted(array, ports[name]) for name, array in arrays.items()}
            elif len(arrays) == 1:
                unnamed.append(word)
            else:
                raise InputError(f"{word} holds {', '.join(arrays)}, but the model takes {', '.join(ports)}")
        else:
            unnamed.append(word)
    waiting = [name for name in ports if name not in feeds]
    if len(unnamed) > len(waiting):
        raise InputError(f"{unnamed[len(waiting)]} is one input too many: the model takes {', '.join(ports)}")
    return feeds | {name: _read(source, ports[name], normalisation) for name, source in zip(waiting, unnamed)}


def _read(source: str, port: Port, normalisation: Normalisation) -> Array:
    path = Path(source)
    if _SHAPE.fullmatch(source) and not path.exists():
        return made_up(replace(port, shape=tuple(map(int, source.split("x")))))
    if path.suffix.lower() not in (".npy", ".npz"):
        with blaming(path, "read as a picture"):
            return read_picture(path, port, normalisation)
    arrays = list(_read_numpy(path).values())
    if len(arrays) != 1:
        raise InputError(f"{path} holds {len(arrays)} arrays, where one is needed")
    return _converted(arrays[0], port)


def _read_numpy(path: Path) -> dict[str, Array]:
    with blaming(path, "read as NumPy data"), path.open("rb") as file:
        if zipfile.is_zipfile(file):
            file.seek(0)
            return {name: np.asarray(array) for name, array in np.lib.npyio.NpzFile(file).items()}
        file.seek(0)
        return {path.stem: np.lib.format.read_array(file, allow_pickle=False)}


def _converted(array: Array, port: Port) -> Array:
    """Floats and integers take the width of the input if they fit. The model refuses any other mismatch."""
    is_alike = any(kind(array.dtype) and kind(port.dtype) for kind in (is_float, is_integer))
    if is_alike and fits(array, port.dtype):
        return array.astype(port.dtype, copy=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def made_up(port: Port) -> Array:
    """Seeded noise from 0 to 1. Integers are all 1, which serves as an index, a length and a mask alike."""
    shape = [n if isinstance(n, int) else USUAL_SIZE if axis else 1 for axis, n in enumerate(port.shape)]
    try:
        if is_float(port.dtype):
            return np.random.default_rng(0).random(shape, np.float32).astype(port.dtype, copy=False)
        return np.ones(shape, port.dtype)
    except (MemoryError, ValueError):
        raise InputError(f"an input of shape {shape} does not fit in memory") from None


def write_outputs(paths: Sequence[Path], outputs: Mapping[str, Array], bgr: bool) -> None:
    """A .npz file takes every output by name. Other files take one output each, in order."""
    arrays = {name: a.astype(np.float32) if a.dtype == BF16 else a for name, a in outputs.items()}
    waiting = list(arrays.values())
    for path in paths:
        with blaming(path, "written"):
            if path.suffix.lower() == ".npz":
                with zipfile.ZipFile(path, "w") as archive:  # np.savez would choke on an output called "file"
                    for name, array in arrays.items():
                        with archive.open(f"{_member_name(name)}.npy", "w", force_zip64=True) as member:
                            np.save(member, array)
            elif not waiting:
                raise InputError(f"no output is left for {path}: the model has {len(outputs)}")
            elif path.suffix.lower() == ".npy":
                with path.open("wb") as file:
                    np.save(file, waiting.pop(0))
            else:
                write_picture(path, waiting.pop(0), bgr)


def _member_name(name: str) -> str:
    """A name from a model file must not act as a path when someone unzips the archive."""
    return re.sub(r"[/\\:\x00]", "_", name)
