"""Pictures as tensors, and tensors as pictures."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from oarlock.errors import InputError
from oarlock.ir import Array, DType, is_float
from oarlock.runtime.ports import Port


@dataclass(frozen=True)
class Normalisation:
    """How a picture's levels, from 0 to 1, become a float input: (level - mean) / std for each channel."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False


def layout_of(shape: tuple[int | str, ...]) -> str | None:
    """Which axis of a picture each axis of `shape` is, such as "nchw". Channels are 1, 3 or 4."""
    layouts = {2: ["hw"], 3: ["chw", "hwc"], 4: ["nchw", "nhwc"]}.get(len(shape), [])
    for layout in layouts:
        if "c" not in layout or shape[layout.index("c")] in (1, 3, 4):
            return layout
    return next((layout for layout in layouts if not isinstance(shape[layout.index("c")], int)), None)


def read_picture(path: Path, port: Port, normalisation: Normalisation) -> Array:
    """The picture, upright, with the channels and any fixed height and width that `port` asks for."""
    layout = layout_of(port.shape)
    if not layout or not (is_float(port.dtype) or port.dtype == np.uint8):
        raise InputError(f"{path} is a picture, but the input is {port}", hint="pass a .npy file")
    fixed = {axis: size for axis, size in zip(layout, port.shape) if isinstance(size, int)}
    bands = _bands(_rgba(path), fixed.get("c", 3 if "c" in layout else 1))
    size = _fitted(bands[0].size, fixed.get("w"), fixed.get("h"))
    levels = np.stack([np.asarray(band.resize(size, Image.Resampling.BILINEAR)) for band in bands], axis=-1)
    nhwc = _normalised(levels, port.dtype, normalisation)[None].repeat(fixed.get("n", 1), axis=0)
    tensor: Array = np.einsum(f"nhwc->{layout}", nhwc)  # axes that the layout lacks have length 1
    return tensor


def _rgba(path: Path) -> Array:
    """The upright picture's levels from 0 to 1, with the channels last."""
    with Image.open(path) as stored:
        picture = ImageOps.exif_transpose(stored)
    if picture.mode.startswith(("I", "F")):  # grey of 16 bits or floats, which `convert` would clip at 255
        grey = np.asarray(picture, np.float32) / (1 if picture.mode == "F" else 65535)
        return np.dstack([grey, grey, grey, np.ones_like(grey)])
    high, low = np.asarray(picture.convert("RGBA"), np.float32), _low_bytes(path)
    if low is None:
        return high / 255
    low[..., 3] = low[..., 3] if picture.mode == "RGBA" else high[..., 3]
    return (256 * high + low) / 65535


def _low_bytes(path: Path) -> Array | None:
    """Pillow keeps only the high bytes of 16-bit colour. Told the other byte order, it gives the low ones."""
    with Image.open(path) as stored:
        tiles = [
            (tile, (tile.args,) if isinstance(tile.args, str) else tile.args or ("",)) for tile in stored.tile
        ]
        match = tiles and re.fullmatch("(RGB[AX]?|LA);16([BLN])", str(tiles[0][1][0]))
        if not match:
            return None
        is_big = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
        mode = "RGBA" if match[1] == "LA" else f"{match[1]};16{'L' if is_big else 'B'}"
        stored.tile = [tile._replace(args=(mode, *arguments[1:])) for tile, arguments in tiles]
        low = np.array(ImageOps.exif_transpose(stored).convert("RGBA"))
    return low[..., [1, 1, 1, 3]] if match[1] == "LA" else low


def _bands(rgba: Array, channels: int) -> list[Image.Image]:
    """One float picture a channel. Where there is no alpha channel, white shows through."""
    levels = rgba if channels == 4 else rgba[..., :3] * rgba[..., 3:] + (1 - rgba[..., 3:])
    red, green, blue, *_ = planes = [*np.moveaxis(levels, -1, 0)]
    if channels == 1:  # ITU-R 601's luma, in a form that leaves grey as it is
        planes = [green + 0.299 * (red - green) + 0.114 * (blue - green)]
    return [Image.fromarray(plane) for plane in planes]


def _fitted(size: tuple[int, int], width: int | None, height: int | None) -> tuple[int, int]:
    """`size` with the sides that are fixed. If only one is, the other keeps the proportion."""
    scale = width / size[0] if width else height / size[1] if height else 1
    return width or max(1, round(size[0] * scale)), height or max(1, round(size[1] * scale))


def _normalised(levels: Array, dtype: DType, normalisation: Normalisation) -> Array:
    channels = levels.shape[-1]
    if normalisation.bgr and channels >= 3:
        levels = levels[..., [2, 1, 0, 3][:channels]]
    if not is_float(dtype):
        return _to_bytes(levels)
    mean, std = np.array(normalisation.mean, np.float32), np.array(normalisation.std, np.float32)
    if not {mean.size, std.size} <= {1, channels} or not std.all():
        raise InputError(f"--mean and --std each take 1 or {channels} numbers, and no --std may be 0")
    scaled: Array = (levels - mean) / std
    return scaled.astype(dtype)


def _to_bytes(levels: Array) -> Array:
    scaled: Array = np.rint(255 * np.nan_to_num(levels.astype(np.float32)).clip(0, 1))
    return scaled.astype(np.uint8)


def write_picture(path: Path, tensor: Array, bgr: bool) -> None:
    """Floats run from 0 to 1, and integers from 0 to 255."""
    layout = layout_of(tensor.shape)
    if not layout or not tensor.size or (layout[0] == "n" and len(tensor) != 1):
        raise InputError(
            f"an output of shape {list(tensor.shape)} is not one picture", hint="save it as .npy"
        )
    hwc = np.einsum(f"{layout}->hwc", tensor) if "c" in layout else tensor[..., None]
    pixels = hwc.clip(0, 255).astype(np.uint8) if tensor.dtype.kind in "iu" else _to_bytes(hwc)
    if pixels.shape[-1] == 1:
        pixels = pixels[..., 0]
    elif bgr:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]]
    Image.fromarray(pixels).save(path)
