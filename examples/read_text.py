"""Read a page with RapidOCR running on Oarlock: `python examples/read_text.py [PICTURE]`.

Needs `pip install rapidocr`, which brings the PP-OCR models. Without a picture it reads a rendered one.
"""

import sys

from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

import oarlock

VERSE = "Row, row, row your boat\nGently down the stream\nLife is but a dream"


def rendered(words: str) -> Image.Image:
    page = Image.new("RGB", (736, 736), "white")
    ImageDraw.Draw(page).text((40, 40), words, fill="black", font=ImageFont.load_default(40), spacing=30)
    return page


if __name__ == "__main__":
    oarlock.use_in("rapidocr")
    reader = RapidOCR(params={"Global.log_level": "warning"})
    result = reader(sys.argv[1] if sys.argv[1:] else rendered(VERSE))
    for line in result.txts or ():
        print(line)
