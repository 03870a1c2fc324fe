"""Double a picture's size with a small Paddle model: `python examples/upscale.py OUTPUT [PICTURE]`.

Without a picture, it halves a drawing, upscales that, and shows the result beside bicubic interpolation.
"""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from drawings import drawing, to_batch, to_picture
from PIL import Image, ImageDraw, ImageFont

import oarlock


def upscale(picture: Image.Image) -> Image.Image:
    model = oarlock.load(Path(__file__).parent / "upscaler")
    start = time.perf_counter()
    doubled = to_picture(model(to_batch(picture)))
    milliseconds = 1e3 * (time.perf_counter() - start)
    print(f"Doubled {picture.width}x{picture.height} pixels in {milliseconds:.1f} ms")
    return doubled


def psnr_db(picture: Image.Image, original: Image.Image) -> float:
    return -10 * np.log10(np.mean((to_batch(picture) - to_batch(original)) ** 2))


def comparison(original: Image.Image, zoom: int = 2, caption_height: int = 40) -> Image.Image:
    half = original.reduce(2)
    panels = {
        "Input": half.resize(original.size, Image.Resampling.NEAREST),
        "Bicubic": half.resize(original.size, Image.Resampling.BICUBIC),
        "Oarlock": upscale(half),
    }
    side = zoom * original.width
    sheet = Image.new("RGB", (len(panels) * (side + 8) - 8, caption_height + side), "white")
    for column, (name, panel) in enumerate(panels.items()):
        caption, left = f"{name}: {psnr_db(panel, original):.1f} dB", column * (side + 8)
        print(caption)
        ImageDraw.Draw(sheet).text((left + 8, 8), caption, fill="black", font=ImageFont.load_default(22))
        sheet.paste(panel.resize((side, side), Image.Resampling.NEAREST), (left, caption_height))
    return sheet


def main(output: Path, picture: Annotated[Path | None, typer.Argument(exists=True)] = None) -> None:
    unseen = np.random.default_rng(1)  # training drew with seed 0
    result = upscale(Image.open(picture)) if picture else comparison(drawing(unseen))
    output.parent.mkdir(parents=True, exist_ok=True)
    result.save(output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    typer.run(main)
