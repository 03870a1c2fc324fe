"""The transfers that Paddle's legacy executor makes by a tensor's layout tag.

Every tensor counts as NCHW until `transfer_layout` tags it NHWC, and elementwise ops pass the tag on.
Only `softmax` asks for a layout: its input is transferred to `data_format`, and never back.
"""

from collections.abc import Mapping
from typing import Any

from oarlock import ops
from oarlock.frontends.paddle.mappers.normalization import NCHW, NHWC, transfer_layout
from oarlock.frontends.paddle.program import Operation
from oarlock.frontends.paddle.registry import spelling_of
from oarlock.ir import Value


class Layouts:
    def __init__(self) -> None:
        self._channels_last: set[Value] = set()

    def apply(self, op: Operation, slots: Mapping[str, Any]) -> dict[str, Any]:
        """The op's output slots, with any transfer that the executor would add or skip."""
        x = slots.get("X", [None])[0]
        if not isinstance(x, Value) or x.rank != 4:
            return spelling_of(op.type).results(slots, op.attrs)
        tag = NHWC if x in self._channels_last else NCHW
        wanted = {"NHWC": NHWC, "NCHW": NCHW}.get(op.attrs.get("data_format", ""), tag)
        if op.type == "softmax" and wanted != tag:
            slots = {**slots, "X": transfer_layout(x, dst_layout=wanted)}
        results = spelling_of(op.type).results(slots, op.attrs)
        y = results.get("Out")
        if op.type == "transfer_layout":
            if op.attrs.get("src_layout") not in (NHWC, NCHW) and op.attrs["dst_layout"] == tag:
                return {"Out": x}
            if op.attrs["dst_layout"] == NHWC:
                self._channels_last.add(results["Out"])
        elif tag == NHWC and isinstance(y, Value) and isinstance(y.op, (ops.Pointwise, ops.Reshape)):
            self._channels_last.add(y)
        return results
