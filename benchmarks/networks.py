"""Paddle networks with seeded random weights: `python -m benchmarks.networks NAME PREFIX` saves one."""

import sys
import warnings
from itertools import pairwise

import numpy as np
import paddle
from paddle import nn
from paddle.tensor.layer_function_generator import generate_activation_fn


def double_conv(channels_in, channels):
    return nn.Sequential(
        nn.Conv2D(channels_in, channels, 3, padding=1, bias_attr=False),
        nn.BatchNorm2D(channels),
        nn.ReLU(),
        nn.Conv2D(channels, channels, 3, padding=1, bias_attr=False),
        nn.BatchNorm2D(channels),
        nn.ReLU(),
    )


class UNet(nn.Layer):
    """Max pooling down, 2x2 transposed convolution up, and a skip connection at each level."""

    def __init__(self, widths=(32, 64, 128, 256), classes=2):
        super().__init__()
        self.encoders = nn.LayerList([double_conv(a, b) for a, b in pairwise((3, *widths))])
        self.ups = nn.LayerList([nn.Conv2DTranspose(a, b, 2, stride=2) for a, b in pairwise(widths[::-1])])
        self.decoders = nn.LayerList([double_conv(2 * b, b) for b in widths[-2::-1]])
        self.head = nn.Conv2D(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for encoder in self.encoders[:-1]:
            skips.append(encoder(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.encoders[-1](x)
        for up, decoder in zip(self.ups, self.decoders):
            x = decoder(paddle.concat([up(x), skips.pop()], axis=1))
        return self.head(x)


class Tanh(nn.Layer):
    """Paddle 3.3 cannot save `nn.Tanh` in the legacy format; the generic activation it can."""

    def forward(self, x):
        return generate_activation_fn("tanh")(x)


def dcgan(widths=(100, 512, 256, 128, 64, 3)):
    """The DCGAN generator, from a 1x1 code to a 64x64 picture."""
    layers = []
    for level, (a, b) in enumerate(pairwise(widths)):
        stride, padding = (2, 1) if level else (1, 0)
        layers.append(nn.Conv2DTranspose(a, b, 4, stride, padding, bias_attr=False))
        layers += [Tanh()] if b == widths[-1] else [nn.BatchNorm2D(b), nn.ReLU()]
    return nn.Sequential(*layers)


def build(name):
    """The network, its declared input shape, and the shape of a batch to calibrate it on."""
    if name == "unet":
        return UNet(), (None, 3, None, None), (2, 3, 64, 64)
    if name == "dcgan":
        return dcgan(), (None, 100, 1, 1), (8, 100, 1, 1)
    return getattr(paddle.vision.models, name)(), (None, 3, None, None), (4, 3, 128, 128)


def calibrate(network, batch, forward=None):
    """Give batch norms the statistics of `batch`. With their initial ones the outputs all but vanish."""
    network.eval()
    for layer in network.sublayers():
        if hasattr(layer, "_variance"):
            layer._momentum = 0.0
            layer.train()
    with paddle.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "When training, we now always track")  # which is the purpose
        (forward or network)(paddle.to_tensor(batch))
    network.eval()


def export(name, prefix):
    paddle.seed(0)
    network, declared, calibration = build(name)
    calibrate(network, np.random.default_rng(0).standard_normal(calibration, dtype=np.float32))
    paddle.jit.save(network, prefix, input_spec=[paddle.static.InputSpec(list(declared), "float32", "x")])


if __name__ == "__main__":
    export(*sys.argv[1:])
