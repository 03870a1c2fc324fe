"""Train a small conv net to read noisy digits: `python examples/train_convnet.py [STEPS]`.

One compiled graph gives the loss and all its gradients, and NumPy does the rest.
"""

import sys

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import oarlock

SIDE = 20
BATCH = 64
RATE, MOMENTUM = 0.05, 0.9
WEIGHTS = {"w1": [16, 1, 3, 3], "b1": [16], "w2": [32, 16, 3, 3], "b2": [32], "w3": [10, 32 * 5 * 5]}


def digits(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Pictures of digits that are sized, shifted, tilted and speckled at random, and their labels."""
    fonts = [ImageFont.load_default(size) for size in range(13, 20)]
    labels = rng.integers(0, 10, count)
    pictures = np.empty((count, 1, SIDE, SIDE), np.float32)
    for i, label in enumerate(labels):
        picture = Image.new("L", (SIDE, SIDE))
        centre = tuple(SIDE / 2 + rng.uniform(-3, 3, 2))
        ImageDraw.Draw(picture).text(centre, str(label), 255, fonts[rng.integers(len(fonts))], "mm")
        tilted = picture.rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR)
        pictures[i] = np.asarray(tilted) / 255 + rng.normal(0, 0.1, (SIDE, SIDE))
    return pictures, labels


def compile_net() -> tuple[oarlock.Model, oarlock.Model]:
    """(weights, pictures) -> digits, and (weights, pictures, labels, 1) -> (loss, gradients)."""
    b = oarlock.NetBuilder("digits")
    w1, b1, w2, b2, w3 = (b.create_input("float32", shape, name) for name, shape in WEIGHTS.items())
    x = b.create_input("float32", ["batch", 1, SIDE, SIDE], "pictures")
    for w, bias in [(w1, b1), (w2, b2)]:
        x = b.pool2d(b.relu(b.conv2d(x, w, paddings=1, bias=bias)), "max", 2, stride=2)
    scores = b.matmul(b.reshape(x, [0, w3.shape[1]]), w3, transpose_y=True)
    reader = b.build(b.argmax(scores, 1))

    labels = b.create_input("int64", ["batch"], "labels")
    loss = -b.reduce_mean(b.gather(b.softmax(scores, mode="log"), b.expand_dims(labels, 1), axis=1))
    return oarlock.compile(reader), oarlock.compile(oarlock.vjp(b.build(loss), wrt=list(WEIGHTS)))


def train(steps: int) -> float:
    """The share of unseen digits that the net reads correctly after `steps` of SGD with momentum."""
    rng = np.random.default_rng(0)
    pictures, labels = digits(rng, 4000)
    read, differentiate = compile_net()
    weights = [
        rng.standard_normal(shape, np.float32) * float(np.prod(shape[1:]) ** -0.5) * (len(shape) > 1)
        for shape in WEIGHTS.values()
    ]
    velocities = [np.zeros_like(weight) for weight in weights]
    for step in range(steps):
        chosen = rng.integers(len(labels), size=BATCH)
        loss, *gradients = differentiate(*weights, pictures[chosen], labels[chosen], 1.0)
        for weight, velocity, gradient in zip(weights, velocities, gradients):
            velocity[...] = MOMENTUM * velocity + gradient
            weight -= RATE * (1 - step / steps) * velocity
        if step % 100 == 0:
            print(f"step {step:4}: loss {loss:.3f}")
    pictures, labels = digits(rng, 1000)
    return float(np.mean(read(*weights, pictures) == labels))


if __name__ == "__main__":
    print(f"It reads {train(int(sys.argv[1]) if sys.argv[1:] else 600):.1%} of unseen digits.")
