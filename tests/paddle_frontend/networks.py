"""Small networks of the kinds that Paddle's suites ship, each with the inputs that it declares."""

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.base.layer_helper import LayerHelper


class Encoder(nn.Layer):
    """Tokens and positions through a transformer, with the padding masked."""

    inputs = (([None, None], "int64"),)

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, 32, padding_idx=0), nn.Embedding(64, 32)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, activation="gelu"), 2)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(paddle.arange(paddle.shape(ids)[1]))
        return self.layers(x, (ids == 0).astype("float32").unsqueeze([1, 2]) * -1e4)


class Recogniser(nn.Layer):
    """CRNN: convolutions down to one row, and a bidirectional LSTM along it."""

    inputs = (([None, 3, 8, None], "float32"),)

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2D(3, 16, 3, 2, 1), nn.ReLU(), nn.MaxPool2D((4, 2)))
        self.sequence, self.head = nn.LSTM(16, 12, 2, "bidirect"), nn.Linear(24, 20)
        self.sequence._dropout_state = paddle.zeros([1], "uint8")  # unset, it stops a legacy export

    def forward(self, x):
        columns = self.features(x).squeeze(2).transpose([0, 2, 1])
        return F.softmax(self.head(self.sequence(columns)[0]))


def multiclass_nms(boxes, scores):
    """Paddle has no public function for the op that its detectors end in."""
    attrs = dict(score_threshold=0.2, nms_top_k=50, keep_top_k=20, nms_threshold=0.4, normalized=False)
    attrs |= dict(nms_eta=1.0, background_label=-1)
    if paddle.framework.in_dynamic_or_pir_mode():
        return paddle._C_ops.multiclass_nms3(boxes, scores, None, *attrs.values())
    helper = LayerHelper("multiclass_nms3")
    results = [helper.create_variable_for_type_inference(t) for t in ("float32", "int32", "int32")]
    outputs = dict(zip(["Out", "Index", "NmsRoisNum"], results))
    helper.append_op(
        type="multiclass_nms3", inputs=dict(BBoxes=boxes, Scores=scores), outputs=outputs, attrs=attrs
    )
    return results


class Detector(nn.Layer):
    """A YOLO head on two levels, and suppression."""

    inputs = (([None, 3, None, None], "float32"), ([None, 2], "int32"))

    def __init__(self):
        super().__init__()
        self.stages = nn.LayerList([nn.Conv2D(3, 8, 4, 4), nn.Conv2D(8, 8, 2, 2)])
        self.head = nn.Conv2D(8, 2 * (5 + 3), 1)

    def forward(self, x, size):
        boxes, scores = [], []
        for level, stage in enumerate(self.stages):
            x = F.leaky_relu(stage(x))
            box, score = paddle.vision.ops.yolo_box(self.head(x), size, [6, 9, 14, 8], 3, 0.1, 4 << level)
            boxes.append(box)
            scores.append(score.transpose([0, 2, 1]))
        detections, _, counts = multiclass_nms(paddle.concat(boxes, 1), paddle.concat(scores, 2))
        return detections, counts


class Decoder(nn.Layer):
    """An attention decoder as in table recognition: it loops, collects in a list, and may stop early."""

    inputs = (([None, None, 8], "float32"), ([1], "int64"))

    def __init__(self):
        super().__init__()
        self.query, self.cell, self.head = nn.Linear(8, 8), nn.Linear(8 + 8 + 6, 8), nn.Linear(8, 6)

    def forward(self, memory, steps):
        batch = paddle.shape(memory)[0]
        hidden, token = paddle.zeros([batch, 8]), paddle.zeros([batch], "int64")
        certainty, scores = paddle.zeros([1]), []
        for _ in range(steps):
            attention = F.softmax(paddle.matmul(self.query(hidden).unsqueeze(1), memory, transpose_y=True))
            context = paddle.squeeze(paddle.matmul(attention, memory), 1)
            hidden = paddle.tanh(self.cell(paddle.concat([hidden, context, F.one_hot(token, 6)], 1)))
            score = F.softmax(self.head(hidden))
            scores.append(score)
            token = paddle.argmax(score, 1)
            certainty = certainty + paddle.mean(paddle.max(score, 1))
            if certainty > 2:
                break
        return paddle.stack(scores, 1), token
