"""Ordinary pictures become the tensors that a model's input asks for."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from oarlock.cli.pictures import Normalisation, read_picture, write_picture
from oarlock.runtime.ports import Port

GREY = np.array([[0, 51, 102], [153, 204, 255]], np.uint8)
RGB = np.stack([GREY, 255 - GREY, GREY // 3], axis=-1)
GREY_AS_RGB = np.stack([GREY] * 3, axis=-1)


def read(path, shape=("n", 3, "h", "w"), dtype="float32", **normalisation):
    return read_picture(path, Port("x", shape, np.dtype(dtype)), Normalisation(**normalisation))


def turned(pixels):
    """Stored on its side, with a tag that says so."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return Image.fromarray(np.rot90(pixels)), dict(exif=exif)


def with_alpha(colours, alpha):
    return Image.fromarray(np.dstack([colours, alpha]).astype(np.uint8))


STORED = {  # the file's name; the picture and how it is saved; the pixels that a viewer shows on white
    "rgb.png": ((Image.fromarray(RGB), {}), RGB),
    "grey.png": ((Image.fromarray(GREY), {}), GREY_AS_RGB),
    "one-bit.png": ((Image.fromarray(GREY > 127), {}), 255 * (GREY_AS_RGB > 127)),
    "palette.gif": ((Image.fromarray(RGB).quantize(), {}), RGB),
    "palette-with-a-clear-colour.png": (
        (Image.fromarray(GREY).convert("P"), dict(transparency=0)),
        np.where(GREY_AS_RGB == 0, 255, GREY_AS_RGB),
    ),
    "black-with-alpha.png": ((with_alpha(0 * RGB, 255 - GREY), {}), GREY_AS_RGB),
    "grey-with-alpha.png": ((with_alpha(0 * GREY, 255 - GREY), {}), GREY_AS_RGB),
    "sixteen-bit.png": ((Image.fromarray(257 * GREY.astype("<u2")), {}), GREY_AS_RGB),
    "sixteen-bit-big-endian.tif": (
        (Image.fromarray((257 * GREY.astype(int)).astype(">u2")), {}),
        GREY_AS_RGB,
    ),
    "sixteen-bit.pgm": ((Image.fromarray(257 * GREY.astype("<u2")), {}), GREY_AS_RGB),
    "float.tif": ((Image.fromarray(GREY / np.float32(255)), {}), GREY_AS_RGB),
    "cmyk.tif": ((Image.fromarray(RGB).convert("CMYK"), {}), RGB),
    "turned.png": (turned(RGB), RGB),
    "turned.tif": (turned(RGB), RGB),
}


@pytest.mark.parametrize("name", STORED)
def test_a_picture_is_read_as_it_is_shown(name, tmp_path):
    (picture, options), shown = STORED[name]
    picture.save(tmp_path / name, **options)
    np.testing.assert_allclose(read(tmp_path / name), shown.transpose(2, 0, 1)[None] / 255, atol=1e-6)


def save_png(path, samples, colour_type):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


DEEP = {"RGB": (2, [0, 1, 2]), "RGBA": (6, [0, 1, 2, 3]), "grey with alpha": (4, [0, 0, 0, 1])}


@pytest.mark.parametrize("name", DEEP)
def test_colour_keeps_all_sixteen_bits(name, tmp_path, rng):
    colour_type, channels = DEEP[name]
    samples = rng.integers(2**16, size=(5, 6, max(channels) + 1))
    save_png(tmp_path / "deep.png", samples, colour_type)
    levels = read(tmp_path / "deep.png", ("h", "w", len(channels)))
    np.testing.assert_array_equal(np.rint(65535 * levels), samples[..., channels])


SHAPES = {  # what the input declares, and what a picture 20 high and 60 wide becomes
    "channels last": (("n", "h", "w", 3), (1, 20, 60, 3)),
    "no batch": ((3, "h", "w"), (3, 20, 60)),
    "one channel": (("n", 1, "h", "w"), (1, 1, 20, 60)),
    "no channel axis": (("h", "w"), (20, 60)),
    "alpha": (("n", 4, "h", "w"), (1, 4, 20, 60)),
    "nothing fixed": (("n", "c", "h", "w"), (1, 3, 20, 60)),
    "everything fixed": ((2, 3, 8, 8), (2, 3, 8, 8)),
    "a fixed height keeps the proportion": (("n", 3, 48, "w"), (1, 3, 48, 144)),
}


@pytest.mark.parametrize("case", SHAPES)
def test_a_picture_takes_the_inputs_shape(case, tmp_path):
    Image.new("RGB", (60, 20), "white").save(tmp_path / "white.png")
    declared, expected = SHAPES[case]
    np.testing.assert_allclose(
        read(tmp_path / "white.png", declared), np.ones(expected, np.float32), 1e-6, strict=True
    )


def test_normalisation_follows_the_models_channel_order(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "rgb.png")
    tensor = read(tmp_path / "rgb.png", ("h", "w", 3), mean=(0.1, 0.2, 0.3), std=(0.5,), bgr=True)
    np.testing.assert_allclose(tensor, (RGB[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5, atol=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
@pytest.mark.parametrize("bgr", [False, True])
def test_writing_undoes_reading(dtype, bgr, tmp_path):
    pixels = np.tile(RGB, (3, 2, 1))
    Image.fromarray(pixels).save(tmp_path / "in.png")
    write_picture(tmp_path / "out.png", read(tmp_path / "in.png", dtype=dtype, bgr=bgr), bgr)
    np.testing.assert_array_equal(Image.open(tmp_path / "out.png"), pixels)
