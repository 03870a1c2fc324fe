"""A model's graph, for the commands that look inside."""

from __future__ import annotations

from collections.abc import Mapping

from oarlock import frontends
from oarlock.errors import NeedsValues
from oarlock.ir import Array, Graph


def read_graph(files: frontends.ModelFiles, feeds: Mapping[str, Array]) -> Graph:
    """The graph as read, with the contents of those `feeds` on which its structure depends."""
    values: dict[str, Array] = {}
    while True:
        try:
            return frontends.read(files, values or None)
        except NeedsValues as need:
            if not values.keys() < {*values, *need.names} <= feeds.keys():
                need.hint = "give them after the model, as NAME=FILE.npy"
                raise
            values |= {name: feeds[name] for name in need.names}
