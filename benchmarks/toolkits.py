"""PaddleDetection's PicoDet-S and PaddleX's SLANet, with seeded random weights.

`python -m benchmarks.toolkits NAME PREFIX` saves one. The zoo runs it in an environment with the toolkits.
"""

import importlib.util
import sys
from types import SimpleNamespace

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec

from benchmarks.networks import calibrate

PICODET_SIDE, SLANET_SIDE = 320, 488
_CANDIDATES = 0.05  # the share of PicoDet's scores that pass its threshold
_THRESHOLD = 0.025


def _without_running(*packages):
    """Lets their modules be imported alone. The packages themselves import everything that training needs."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def _pictures(side):
    return np.random.default_rng(0).standard_normal((4, 3, side, side), dtype=np.float32)


class PicoDet(nn.Layer):
    """The sizes are those of the configuration picodet_s_320_coco_lcnet."""

    def __init__(self):
        super().__init__()
        parts = (f"ppdet.modeling.{part}" for part in ("assigners", "backbones", "heads", "necks"))
        _without_running("ppdet", "ppdet.data", "ppdet.data.transform", "ppdet.modeling", *parts)
        from ppdet.modeling.backbones.lcnet import LCNet
        from ppdet.modeling.heads.pico_head import PicoFeat, PicoHeadV2
        from ppdet.modeling.layers import MultiClassNMS
        from ppdet.modeling.necks.lc_pan import LCPAN

        backbone = LCNet(scale=0.75, feature_maps=[3, 4, 5])
        neck = LCPAN([level.channels for level in backbone.out_shape], 96, num_features=4)
        self.features = nn.Sequential(backbone, neck)
        self.head = PicoHeadV2(
            PicoFeat(96, 96, num_fpn_stride=4, num_convs=2, share_cls_reg=True, use_se=True),
            fpn_stride=[8, 16, 32, 64],
            loss_class=SimpleNamespace(use_sigmoid=False),
            reg_max=7,
            cell_offset=0.5,
            nms=MultiClassNMS(_THRESHOLD, nms_top_k=1000, keep_top_k=100, nms_threshold=0.6),
            eval_size=[PICODET_SIDE] * 2,
        )

    def scores_and_boxes(self, image):
        return self.head(self.features({"image": image}))

    def forward(self, image, scale_factor):
        return self.head.post_process(self.scores_and_boxes(image), scale_factor)


def picodet():
    """Untrained, every score is near 0.07 and passes. So they are spread out, and then lowered."""
    network, pictures = PicoDet(), _pictures(PICODET_SIDE)
    calibrate(network, pictures, network.scores_and_boxes)
    for layer in (*network.head.head_cls_list, *network.head.head_reg_list):
        layer.weight.set_value(layer.weight * 30)
    for _ in range(3):  # a score is about exp(logit / 2)
        scores = network.scores_and_boxes(paddle.to_tensor(pictures))[0].numpy()
        for layer in network.head.head_cls_list:
            layer.bias.set_value(
                layer.bias + 2 * float(np.log(_THRESHOLD / np.quantile(scores, 1 - _CANDIDATES)))
            )
    image = InputSpec([None, 3, PICODET_SIDE, PICODET_SIDE], name="image")
    return network, [image, InputSpec([None, 2], name="scale_factor")]


class SLANet(nn.Layer):
    """PaddleX's layers, in a loop that Paddle can save: it fills tensors where PaddleX's appends to lists."""

    def __init__(self, backbone, head):
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, x):
        config, features = self.head.config, self.backbone(x)
        batch, longest, tokens = paddle.shape(x)[0], config.max_text_length + 1, config.out_channels
        hidden, token = paddle.zeros([batch, config.hidden_size]), paddle.zeros([batch], "int64")
        logits, sequence = paddle.zeros([batch, longest, tokens]), paddle.zeros([batch, longest], "int64")
        step = paddle.zeros([], "int64")
        goes_on = step < longest
        while goes_on:
            hidden, _ = self.head.structure_attention_cell(
                hidden, features, nn.functional.one_hot(token, tokens)
            )
            scores = self.head.structure_generator(hidden)
            token = scores.argmax(1)
            logits[:, step] = scores
            sequence[:, step] = token
            step += 1
            has_ended = (sequence == tokens - 1).any(1).all()
            goes_on = paddle.logical_and(step < longest, paddle.logical_not(has_ended))
        return nn.functional.softmax(logits[:, :step])


def slanet():
    models = "paddlex.inference.models"
    tasks = (
        f"{models}.{task}" for task in ("doc_vlm", "image_classification", "table_structure_recognition")
    )
    packages = [name for task in tasks for name in (task, f"{task}.modeling")]
    _without_running("paddlex", "paddlex.inference", models, f"{models}.common", *packages)
    from paddlex.inference.models.table_structure_recognition.modeling import slanet

    # PaddleX uses a spelling of later Paddles, which cannot save these layers in the legacy format.
    nn.Conv2d = lambda *sizes, bias=True, **options: nn.Conv2D(
        *sizes, bias_attr=None if bias else False, **options
    )
    config = slanet.SLANetConfig()
    backbone = slanet.SLANetBackbone(config)
    calibrate(backbone, _pictures(SLANET_SIDE))
    network = SLANet(backbone, slanet.SLANetSLAHead(config))
    network.eval()
    return network, [InputSpec([None, 3, None, None], name="x")]


def export(name, prefix):
    paddle.seed(0)
    network, inputs = {"picodet": picodet, "slanet": slanet}[name]()
    paddle.jit.save(paddle.jit.to_static(network, inputs, full_graph=True), prefix)


if __name__ == "__main__":
    export(*sys.argv[1:])
