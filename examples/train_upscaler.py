"""Train the 2x upscaler with Paddle and save it in examples/upscaler. It takes a few minutes on one core."""

from pathlib import Path

import numpy as np
import paddle
from drawings import drawing, to_batch
from paddle import nn

STEPS, BATCH, PATCH = 4000, 16, 48


class Upscaler(nn.Layer):
    """Each pixel repeated four times, plus detail from three convolutions and a transposed one."""

    def __init__(self, width=32):
        super().__init__()
        self.detail = nn.Sequential(
            nn.Conv2D(3, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2D(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2D(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2DTranspose(width, 3, 4, stride=2, padding=1, weight_attr=nn.initializer.Constant(0)),
        )

    def forward(self, picture):
        return nn.functional.interpolate(picture, scale_factor=2) + self.detail(picture - 0.5)


def patches(pictures, rng):
    """A batch of random patches at half size, and the same at full size."""
    corners = rng.integers(0, pictures.shape[-1] - PATCH, (BATCH, 2))
    chosen = rng.integers(0, len(pictures), BATCH)
    full = np.stack([pictures[i, :, y : y + PATCH, x : x + PATCH] for i, (y, x) in zip(chosen, corners)])
    half = full.reshape(BATCH, 3, PATCH // 2, 2, PATCH // 2, 2).mean((3, 5))
    return paddle.to_tensor(half), paddle.to_tensor(full)


def main():
    paddle.seed(0)
    rng = np.random.default_rng(0)
    pictures = np.concatenate([to_batch(drawing(rng)) for _ in range(150)])
    network = Upscaler()
    rate = paddle.optimizer.lr.OneCycleLR(4e-3, STEPS, phase_pct=0.1, end_learning_rate=1e-5)
    optimizer = paddle.optimizer.Adam(rate, parameters=network.parameters())
    for step in range(STEPS):
        half, full = patches(pictures, rng)
        loss = nn.functional.mse_loss(network(half), full).sqrt()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        rate.step()
        if step % 500 == 0:
            print(f"step {step}: {-20 * np.log10(float(loss)):.1f} dB", flush=True)

    network.eval()
    prefix = Path(__file__).parent / "upscaler" / "inference"
    paddle.jit.save(
        network, str(prefix), [paddle.static.InputSpec([None, 3, None, None], "float32", "picture")]
    )


if __name__ == "__main__":
    main()
