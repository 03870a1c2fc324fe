"""Random drawings of shapes and words, which the upscaler learns from and is shown on."""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont

OVERSAMPLING = 4  # shapes are drawn this much larger and then shrunk, which smooths their edges


def drawing(rng: np.random.Generator, side: int = 256) -> Image.Image:
    def colour() -> tuple[int, ...]:
        return tuple(rng.integers(0, 256, 3).tolist())

    def points(count: int) -> list[float]:
        centre = rng.uniform(0, side, 2)
        return (OVERSAMPLING * (centre + rng.normal(0, side / 6, (count, 2)))).ravel().tolist()

    large = (OVERSAMPLING * side,) * 2
    corners = Image.fromarray(rng.integers(120, 256, (2, 2, 3), np.uint8))
    picture = corners.resize(large, Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    for _ in range(4):
        pen.polygon(points(3), fill=colour())
        pen.circle(
            points(1), OVERSAMPLING * rng.uniform(5, 40), outline=colour(), width=int(rng.integers(4, 30))
        )
        pen.line(points(3), fill=colour(), width=int(rng.integers(3, 12)))
    for _ in range(8):
        word = "".join(rng.choice(list(string.ascii_letters + string.digits), 8))
        font = ImageFont.load_default(OVERSAMPLING * rng.uniform(12, 32))
        pen.text(points(1), word, fill=colour() if rng.random() < 0.5 else "black", font=font, anchor="mm")
    return picture.reduce(OVERSAMPLING)


def to_batch(picture: Image.Image) -> np.ndarray:
    """The picture as the upscaler takes it: [1, 3, height, width], RGB from 0 to 1."""
    return np.asarray(picture.convert("RGB"), np.float32).transpose(2, 0, 1)[None] / 255


def to_picture(batch: np.ndarray) -> Image.Image:
    return Image.fromarray(np.rint(255 * batch[0].clip(0, 1)).astype(np.uint8).transpose(1, 2, 0))
