"""Inputs that are written out on the command line: `1,1`, `16000`, `true` or `[[1,2],[3,4]]`."""

from __future__ import annotations

import json
import math
import re

import numpy as np

from oarlock.errors import InputError
from oarlock.ir import BOOL, Array
from oarlock.runtime.ports import Port

_ITEM = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf|nan|true|false"
_FLAT = re.compile(rf"({_ITEM})(, ?({_ITEM}))*,?", re.IGNORECASE)


def is_literal(word: str, port: Port) -> bool:
    """One whole number is a vector's length, unless the input cannot be a vector of several elements."""
    if word.isdecimal() and len(port.shape) == 1 and port.shape != (1,):
        return False
    return word.startswith("[") or bool(_FLAT.fullmatch(word))


def read_literal(word: str, port: Port) -> Array:
    """Brackets give the shape. Without them, the numbers fill the input's, along its last free axis."""
    if word.startswith("["):
        try:
            return _typed(np.array(json.loads(word.lower())), port)
        except (RecursionError, ValueError):
            raise InputError(f"{word} is not an array", hint="write it as [[1,2],[3,4]]") from None
    numbers = np.array([_number(item.strip().lower()) for item in word.removesuffix(",").split(",")])
    if not port.form.has_rank:
        return _typed(numbers if "," in word else numbers[0], port)
    shape = [n if isinstance(n, int) else 1 for n in port.shape]
    if free := [axis for axis, n in enumerate(port.shape) if not isinstance(n, int)]:
        shape[free[-1]] = len(numbers) // max(math.prod(shape), 1)
    if len(numbers) != math.prod(shape):
        hint = f"if they are a shape, write {word.replace(',', 'x')}" if len(numbers) == len(shape) else ""
        raise InputError(f"{len(numbers)} numbers do not fill the input {port}", hint)
    return _typed(numbers.reshape(shape), port)


def _number(item: str) -> float:
    if item in ("true", "false"):
        return item == "true"
    return int(item) if item.lstrip("+-").isdecimal() else float(item)


def _typed(numbers: Array, port: Port) -> Array:
    if port.dtype == BOOL and np.isin(numbers, (0, 1)).all():
        return np.asarray(numbers, BOOL)
    return port.accept(numbers.tolist())
