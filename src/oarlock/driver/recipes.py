"""A recipe: the precision of each layer of one model, and its stored form."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.errors import ModelFileError, OarlockError

#: Of the stored form. Every release reads all earlier ones.
VERSION = 1
LAYER_PRECISIONS = ("fp32", "int16", "int8")

_MOST_BYTES = 16 << 20
_PLACE = re.compile(r", ((?:node|op) \d+, [\w.]+)")


def layer_name(where: str) -> str:
    """An op's number and type, after those of the ops around it. It depends on the model's file alone."""
    return ", ".join(_PLACE.findall(where)) or where


@dataclass(frozen=True)
class Recipe:
    """What `oarlock.quantize` chose, for `load` to take as its precision."""

    #: The SHA-256 of each of the model's files, sorted.
    model: tuple[str, ...]
    #: The precision of each layer, by its name. Those that are left out are in fp32.
    layers: Mapping[str, str]
    #: What was asked for, and what was measured on the samples. They change nothing.
    max_error: float
    error: float
    speedup: float

    def save(self, path: str | os.PathLike[str]) -> None:
        figures = dict(max_error=self.max_error, error=self.error, speedup=self.speedup)
        stored = dict(oarlock_recipe=VERSION, model_sha256=self.model, **figures, layers=dict(self.layers))
        try:
            Path(path).write_text(json.dumps(stored, indent=2) + "\n", "utf-8")
        except OSError as error:
            raise OarlockError(f"{path} cannot be written: {error.strerror}") from None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Recipe:
        try:
            with Path(path).open("rb") as file:
                return cls._of(json.loads(file.read(_MOST_BYTES)))
        except OSError as error:
            raise ModelFileError(f"the recipe {path} cannot be read: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise ModelFileError(
                f"{path} is not a recipe: {error}", "make one with oarlock quantize"
            ) from None

    @classmethod
    def _of(cls, stored: Any) -> Recipe:
        match stored:
            case {"oarlock_recipe": int(version)} if version > VERSION:
                message = f"the recipe has version {version}, and this Oarlock reads up to {VERSION}"
                raise ModelFileError(message, "upgrade Oarlock, or make the recipe again")
            case {"oarlock_recipe": 1, "model_sha256": [*digests], "layers": {**layers}}:
                for name, precision in layers.items():
                    if precision not in LAYER_PRECISIONS:
                        raise ValueError(
                            f"{name} has {precision!r}, not one of {', '.join(LAYER_PRECISIONS)}"
                        )
                figures = (stored.get(name, 0) for name in ("max_error", "error", "speedup"))
                return cls(tuple(map(str, digests)), dict(stored["layers"]), *figures)
        raise ValueError("it needs oarlock_recipe, model_sha256 and layers")

    def __hash__(self) -> int:
        return hash((self.model, *self.layers.items()))
