"""Rendered text for the OCR models: on noise a detector says all but nothing, and any comparison passes."""

import string
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

WORDS = (
    "river boat rudder anchor harbour compass current sailor morning island bridge lantern weather channel "
    "timber paddle stroke signal north water engine vector kernel number window garden yellow market"
).split()


def phrase(rng: np.random.Generator, font: ImageFont.FreeTypeFont, width: int) -> str:
    """As many random words as fit in `width` pixels, and at least one."""
    words = [rng.choice(WORDS)]
    while font.getlength(" ".join([*words, word := rng.choice(WORDS)])) <= width:
        words.append(word)
    return " ".join(words)


def page(height: int = 736, width: int = 960, seed: int = 0) -> tuple[Image.Image, list[str]]:
    """A page of dark lines of words on white, and those lines."""
    rng, font, margin = np.random.default_rng(seed), ImageFont.load_default(26), 12
    picture = Image.new("RGB", (width, height), "white")
    lines = []
    for top in range(margin, max(height - 40, margin + 1), 52):
        lines.append(phrase(rng, font, int((width - 2 * margin) * rng.uniform(0.4, 1))))
        ImageDraw.Draw(picture).text((margin, top), lines[-1], fill="black", font=font)
    return picture, lines


def to_tensor(pictures: Sequence[Image.Image]) -> np.ndarray:
    """A batch as PP-OCR takes it: NCHW, blue first, from -1 to 1."""
    bgr = np.stack([np.asarray(picture.convert("RGB"))[..., ::-1] for picture in pictures])
    return np.ascontiguousarray(bgr.transpose(0, 3, 1, 2), np.float32) / 127.5 - 1


def page_batch(batch: int = 1, height: int = 736, width: int = 960, seed: int = 0) -> np.ndarray:
    """A detector's input, [batch, 3, height, width]."""
    return to_tensor([page(height, width, seed + i)[0] for i in range(batch)])


def line_batch(batch: int = 6, width: int = 320, seed: int = 0) -> tuple[np.ndarray, list[str]]:
    """A recogniser's or direction classifier's input, [batch, 3, 48, width], and what each line says."""
    rng, font, margin = np.random.default_rng(seed), ImageFont.load_default(34), 6
    lines = [phrase(rng, font, width - 2 * margin) for _ in range(batch)]
    pictures = [Image.new("RGB", (width, 48), "white") for _ in lines]
    for picture, line in zip(pictures, lines):
        ImageDraw.Draw(picture).text((margin, 24), line, fill="black", font=font, anchor="lm")
    return to_tensor(pictures), lines


def decode(scores: np.ndarray, alphabet: Sequence[str]) -> list[str]:
    """Greedy CTC decoding of [batch, steps, classes]: class 0 is the blank, and the last one the space."""
    symbols = ["", *alphabet, " "]
    return [
        "".join(symbols[k] for k in best[np.diff(best, prepend=0) != 0]).strip() for best in scores.argmax(-1)
    ]


def hard_lines(batch: int = 6, width: int = 320, seed: int = 0) -> np.ndarray:
    """Blurred, noisy lines of random letters, which no knowledge of words helps to read."""
    rng, font, pictures = np.random.default_rng(seed), ImageFont.load_default(32), []
    for _ in range(batch):
        picture = Image.new("RGB", (width, 48), "white")
        letters = "".join(rng.choice(list(string.ascii_letters + string.digits), width // 24))
        ImageDraw.Draw(picture).text((6, 24), letters, fill="black", font=font, anchor="lm")
        levels = np.asarray(picture.filter(ImageFilter.GaussianBlur(1.2))) + rng.normal(0, 12, (48, width, 1))
        pictures.append(Image.fromarray(levels.clip(0, 255).astype(np.uint8)))
    return to_tensor(pictures)
