"""Inputs and outputs that are more than a tensor of one rank, and the tensors that stand for them in a graph.

A graph is made for one rank of each input, and an optional input is either there or not. Outputs vary from
run to run, so further outputs say what the earlier ones are.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oarlock.errors import InputError
from oarlock.ir.dtypes import I64, Array, DType
from oarlock.ir.types import TensorType

#: Begins the name of an output that holds the rank of the output whose position follows. That one has leading
#: axes of length 1 up to the highest rank that it can have.
RANK_OF = "<rank of output> "
#: Likewise for the table of a sequence. The output itself holds the items' elements.
TABLE_OF = "<table of output> "
#: In place of a rank: an optional that is empty. In a table: an axis that an item does not have.
ABSENT = -1


@dataclass(frozen=True)
class Form:
    """How an input or output differs from a plain tensor. The shape of a sequence is that of its items."""

    has_rank: bool = True
    is_sequence: bool = False
    is_optional: bool = False


PLAIN = Form()


@dataclass(frozen=True)
class Declared:
    type: TensorType
    form: Form = PLAIN


@dataclass(frozen=True)
class Signature:
    """What a file declares beyond the inputs and outputs of its graph."""

    #: All of the inputs, if one is not plain.
    inputs: Mapping[str, Declared] = field(default_factory=dict)
    #: The outputs that are not plain.
    outputs: Mapping[str, Declared] = field(default_factory=dict)
    #: The constants that a caller may replace.
    overridable: Mapping[str, Declared] = field(default_factory=dict)


def ranks_name(name: str) -> str:
    """Names the value that tells a front end the ranks of an input which is not as its file declares."""
    return f"<ranks of> {name}"


def table_name(name: str) -> str:
    return f"<table of> {name}"


def ranks_given(signature: Signature | None, feeds: Mapping[str, Any]) -> dict[str, Array]:
    """The values that tell a front end how these inputs differ from what their file declares."""
    inputs = signature.inputs if signature else {}
    found = ((name, _ranks(name, x, feeds[name])) for name, x in inputs.items() if name in feeds)
    return {ranks_name(name): ranks for name, ranks in found if ranks is not None}


def _ranks(name: str, declared: Declared, given: Any) -> Array | None:
    """The least and the highest rank, or nothing for a sequence without items."""
    if given is None:
        return np.array([ABSENT, ABSENT], I64)
    form, wanted = declared.form, declared.type.shape
    if form.is_sequence and not isinstance(given, list | tuple):
        raise InputError(f"input {name!r} must be a list of arrays, not a {type(given).__name__}")

    def fits(shape: Sequence[int]) -> bool:
        return len(shape) == len(wanted) and all(n == m for n, m in zip(wanted, shape) if isinstance(n, int))

    if form.has_rank and (not form.is_sequence or all(fits(item.shape) for item in given)):
        return None
    ranks = [len(item.shape) for item in (given if form.is_sequence else [given])]
    return np.array(ranks and [min(ranks), max(ranks)], I64)


def in_words(name: str, ranks: Array) -> str:
    """What a value of `ranks_given` says."""
    least, most = ranks if ranks.size else (ABSENT, ABSENT)
    said = (
        "is empty"
        if most == ABSENT
        else f"has rank {most}"
        if least == most
        else f"has ranks {least} to {most}"
    )
    return f"{name.removeprefix(ranks_name(''))} {said}"


def as_tensors(signature: Signature | None, feeds: Mapping[str, Any]) -> dict[str, Array]:
    """The inputs of the graph that stand for those of the model."""
    tensors = {}
    for name, given in feeds.items():
        x = signature.inputs.get(name) if signature else None
        if x and x.form.is_sequence and given is not None:
            tensors[name], tensors[table_name(name)] = _packed(given, x.type.dtype, x.type.rank)
        elif given is not None:
            tensors[name] = given
    return tensors


def _packed(items: Sequence[Array], dtype: DType, rank_if_empty: int) -> tuple[Array, Array]:
    """The items' elements, and a table with a row for each item: where it starts, and then its shape."""
    table = np.full((len(items), 1 + max((x.ndim for x in items), default=rank_if_empty)), ABSENT, I64)
    start = 0
    for row, x in zip(table, items):
        row[: 1 + x.ndim] = start, *x.shape
        start += x.size
    return np.concatenate([np.empty(0, dtype), *map(np.ravel, items)]), table


def _unpacked(elements: Array, table: Array) -> list[Array]:
    shapes = ([n for n in row if n != ABSENT] for row in table[:, 1:].tolist())
    return [elements[i : i + math.prod(shape)].reshape(shape) for i, shape in zip(table[:, 0], shapes)]


def describes_another(output_name: str) -> bool:
    return output_name.startswith((RANK_OF, TABLE_OF))


def as_delivered(names: Sequence[str], outputs: Sequence[Array]) -> list[Any]:
    """A graph's outputs as its caller sees them: arrays of their own ranks, lists of those, or None."""
    kept: list[Any] = [y for name, y in zip(names, outputs, strict=True) if not describes_another(name)]
    for name, about in zip(names, outputs, strict=True):
        if not describes_another(name):
            continue
        y = kept[position := int(name.rpartition(" ")[2])]
        if name.startswith(TABLE_OF):
            kept[position] = _unpacked(np.asarray(y), np.asarray(about))
        elif int(about) == ABSENT:
            kept[position] = None
        elif not isinstance(y, list):
            kept[position] = y.reshape(y.shape[y.ndim - int(about) :])
    return kept
