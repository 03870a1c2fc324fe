"""What float models gain and lose in integers: `python -m benchmarks.accuracy`.

Each is compared with itself in fp32, on inputs that were not among a recipe's samples.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from PIL import Image

import oarlock
from benchmarks import page, text, zoo
from benchmarks.engines import Settings
from oarlock.ir.distances import relative_error

_SAMPLES, _TRIALS = range(4), range(100, 200)
_MAX_ERROR = 0.05
_IMAGENET_MEAN, _IMAGENET_STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def _photograph(seed: int) -> np.ndarray:
    """A random square of one, at least three fifths as wide as its shorter side, as ResNet-50 takes it."""
    rng, paths = np.random.default_rng(seed), zoo.photographs()
    picture = Image.open(paths[seed % len(paths)]).convert("RGB")
    side = min(picture.size) * rng.uniform(0.6, 1)
    left, top = (rng.uniform(0, size - side) for size in picture.size)
    levels = (
        np.asarray(picture.resize((224, 224), box=(left, top, left + side, top + side)), np.float32) / 255
    )
    return np.ascontiguousarray(((levels - _IMAGENET_MEAN) / _IMAGENET_STD).transpose(2, 0, 1)[None])


def _lines(scores: np.ndarray) -> list[str]:
    return text.decode(scores, [chr(0x4E00 + k) for k in range(scores.shape[-1])])


def _speedup(quick: Callable, exact: Callable, inputs: Sequence) -> float:
    def seconds(run: Callable, x) -> float:
        start = time.perf_counter()
        run(x)
        return time.perf_counter() - start

    return statistics.median(seconds(exact, x) / seconds(quick, x) for x in inputs)


def _print(title: str, precision: str, speedup: float, error: str, answers: str) -> None:
    print(f"| {title} | {precision} | {speedup:.2f} | {error} | {answers} |", flush=True)


def model(title: str, name: str, draw: Callable[[int], np.ndarray], answers: Callable, what: str) -> None:
    path, inputs = zoo.path(name), list(map(draw, _TRIALS))
    exact, recipe = (
        oarlock.load(path),
        oarlock.quantize(path, [[draw(seed)] for seed in _SAMPLES], _MAX_ERROR),
    )
    for label, precision in (('`"int8"`', "int8"), (f"`max_error={_MAX_ERROR}`", recipe)):
        quick, squares, same = oarlock.load(path, precision=precision), [], []
        for x in inputs:
            y, truth = quick(x), exact(x)
            squares.append(relative_error(y, truth) ** 2)
            same += [a == b for a, b in zip(answers(y), answers(truth), strict=True)]
        error, alike = statistics.fmean(squares) ** 0.5, f"{sum(same)} of {len(same)} {what} as in fp32"
        _print(title, label, _speedup(quick, exact, inputs), f"{error:.3f}", alike)


def whole_page() -> None:
    """A line that is misread is so in another way each time, so here the lines that are right are counted."""
    drawn = [text.page(1280, 960, seed) for seed in _TRIALS[:10]]
    pages, readers, right = [{"page": np.asarray(picture)} for picture, _ in drawn], [], []
    for precision in ("int8", "fp32"):
        readers.append(page.load("oarlock", Settings(precision=precision), pages[0], replay=False))
        read = ("".join(map(chr, readers[-1](feeds)[0])).split("\n") for feeds in pages)
        right.append([line in found for found, (_, lines) in zip(read, drawn) for line in lines])
    answers = f"{sum(right[0])} of {len(right[0])} lines right; in fp32, {sum(right[1])}"
    _print("RapidOCR, a whole page", '`"int8"`', _speedup(*readers, pages), "", answers)


if __name__ == "__main__":
    print("| Model | Precision | Speed-up over fp32 | Error | Answers |\n|---|---|---:|---:|---:|")
    for version in ("v6", "v4"):
        model(f"PP-OCR{version} rec", f"{version}-rec", partial(text.hard_lines, 6, 320), _lines, "lines")
    model("ResNet-50", "resnet50-imagenet", _photograph, lambda logits: logits.argmax(-1), "classes")
    whole_page()
