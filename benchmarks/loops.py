"""Recurrent layers, suppression and plain loops, as ONNX models that every engine can read."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

_HEAD = '<ir_version: 8, opset_import: ["": 17]>'


def recurrent(op: str, shape: tuple[int, int, int], hidden: int, directions: int = 1) -> onnx.ModelProto:
    """An LSTM or a GRU as PyTorch exports it, over [step, batch, feature]."""
    steps, batch, features = shape
    direction = "bidirectional" if directions == 2 else "forward"
    gates, reset = (3, ", linear_before_reset = 1") if op == "GRU" else (4, "")
    model = parser.parse_model(f"""{_HEAD}
        recurrent (float[{steps}, {batch}, {features}] x)
        => (float[{steps}, {directions}, {batch}, {hidden}] y) {{
            y = {op} <hidden_size = {hidden}, direction = "{direction}" {reset}> (x, w, r, b)
        }}""")
    rng, rows = np.random.default_rng(1), gates * hidden
    for name, sides in {"w": (rows, features), "r": (rows, hidden), "b": (2 * rows,)}.items():
        weights = rng.uniform(-1, 1, (directions, *sides)) / np.sqrt(hidden)
        model.graph.initializer.append(numpy_helper.from_array(weights.astype(np.float32), name))
    return model


def suppression(classes: int, boxes: int, most: int, threshold: float) -> onnx.ModelProto:
    return parser.parse_model(f"""{_HEAD}
        suppression (float[1, {boxes}, 4] boxes, float[1, {classes}, {boxes}] scores) => (int64[kept, 3] y)
        <int64[1] most = {{{most}}}, float[1] iou = {{0.45}}, float[1] threshold = {{{threshold}}}> {{
            y = NonMaxSuppression (boxes, scores, most, iou, threshold)
        }}""")


def _loop(step: str, width: int, rows: int | str) -> onnx.ModelProto:
    """`state` starts as x, and `step` makes the `next` one."""
    return parser.parse_model(f"""{_HEAD}
        loop (float[1, {width}] x, int64 trips) => (float[{rows}, {width}] y) <bool always = {{1}}> {{
            y = Loop (trips, always, x) <body = trip (int64 i, bool go, float[{rows}, {width}] state)
                => (bool again, float[{rows}, {width}] next) {{
                    again = Identity (go)
                    {step}
                }}>
        }}""")


def counting(width: int) -> onnx.ModelProto:
    return _loop("next = Add (state, x)", width, 1)


def growing(width: int) -> onnx.ModelProto:
    return _loop("n = Cast <to = 1> (i) row = Mul (x, n) next = Concat <axis = 0> (state, row)", width, "?")
