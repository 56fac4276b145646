"""Decode an image file: upright, with the channels that are wanted, and at its own bit depth."""

import contextlib
import importlib.util
import io
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from emery.base import tuning
from emery.base.dtypes import F32, F64, U16, U32
from emery.base.errors import Error, LimitError
from emery.base.extras import missing_extra
from emery.base.locks import fork_safe_lock, import_lock

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's mode for each channel count.
MAX_PIXELS = 2**27
WHITE_8, WHITE_16 = 2**8 - 1, 2**16 - 1

_FORMATS = ("AVIF", "BMP", "GIF", "HEIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_LUMA = 0.299, 0.587, 0.114  # ITU-R BT.601, as Pillow converts.
# The EXIF orientations that exchange the axes, and that reverse each axis of the upright image.
_TRANSPOSING, _REVERSING_X, _REVERSING_Y = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_warnings_lock = fork_safe_lock()  # `catch_warnings` changes the whole process.

Box = tuple[float, float, float, float]


class DecodedImage(NamedTuple):
    """Pillow's image if it has 8 bits per channel, or else an array of [height, width, channel].

    Attributes:
        size: the width and height of the upright image in the file.
        box: what that image covers of `pixels`, which may have been decoded at a reduced size.
        white: the level of white, or None if the values have no fixed range.
        is_truncated: whether the file has more bits than could be decoded.
    """

    pixels: Image.Image | np.ndarray
    size: tuple[int, int]
    box: Box
    white: int | None
    is_truncated: bool = False


def decode_image(
    contents: bytes, channels: int, reduction: Callable[[tuple[int, int]], float]
) -> DecodedImage:
    """Decode the first frame. Alpha is flattened onto white, unless four channels are wanted.

    `reduction` is given the upright size, and returns the factor by which the image will shrink.
    """
    with _reporting_damage():
        image = _open(contents)
        reduced = _reduce_jpeg(image, reduction) if image.format in ("JPEG", "MPO") else None
        is_deep_color = image.mode in ("RGB", "RGBA") and _has_wide_samples(image)
        levels = _color_levels(contents) if is_deep_color else None
        is_unsigned = _tiff_tag(image, TiffImagePlugin.SAMPLEFORMAT) in (None, (1,))
        if levels is None:
            ImageOps.exif_transpose(image, in_place=True)
    if levels is not None:
        return _from_levels(levels, WHITE_16, channels)
    if image.mode.startswith("I;16") or (image.mode, image.format) in (("I", "PPM"), ("I", "PNG")):
        return _from_levels(np.atleast_3d(np.asarray(image, F32)), WHITE_16, channels)
    if image.mode in ("I", "F"):
        values = np.atleast_3d(np.asarray(image))
        if image.mode == "I" and is_unsigned:  # Pillow takes all such integers for signed.
            values = values.view(U32)
        return _from_levels(values.astype(F64), None, channels)
    size, box = reduced or (image.size, (0, 0, *image.size))
    return DecodedImage(_convert(image, MODES[channels]), size, box, WHITE_8, is_deep_color)


def too_many_pixels_error() -> LimitError:
    return LimitError(f"an image may have at most {MAX_PIXELS:,} pixels")


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels_error() from None
    except Exception as error:  # A damaged file fails in whichever decoder it reaches.
        raise Error(f"the image cannot be read: {error}") from None


def _open(contents: bytes) -> ImageFile.ImageFile:
    """Read an image's header."""
    is_heif = contents[4:8] == b"ftyp" and contents[8:12] in _HEIF_BRANDS
    with import_lock:
        Image.init()
        if is_heif and "HEIF" not in Image.OPEN and importlib.util.find_spec("pillow_heif"):
            importlib.import_module("pillow_heif").register_heif_opener()
    try:
        with _warnings_lock, warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(contents), "r", [f for f in _FORMATS if f in Image.OPEN])
            if image.format in ("JPEG", "MPO", "TIFF"):
                image.getexif()  # Cameras write EXIF that Pillow warns about.
    except UnidentifiedImageError:
        if is_heif and "HEIF" not in Image.OPEN:
            raise missing_extra("heif", "HEIC") from None
        raise Error("it is not an image") from None
    if image.width * image.height > MAX_PIXELS:
        raise too_many_pixels_error()
    return image


def _reduce_jpeg(
    image: ImageFile.ImageFile, reduction: Callable[[tuple[int, int]], float]
) -> tuple[tuple[int, int], Box] | None:
    """Have libjpeg scale down as it decodes. Return the `size` and `box` of `DecodedImage`."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)

    def upright(pair: Any) -> Any:
        return pair[::-1] if orientation in _TRANSPOSING else pair

    size = upright(image.size)
    factor = reduction(size) / tuning.JPEG_OVERSAMPLING
    least = math.ceil(image.width / factor), math.ceil(image.height / factor)
    if factor < 2 or not (draft := image.draft(None, least)):
        return None
    # The reduced size is rounded up, so the last stored row and column are only partly covered.
    (width, height), (full_width, full_height) = upright(draft[1][2:]), upright(image.size)
    left = (full_width - width) * (orientation in _REVERSING_X)
    top = (full_height - height) * (orientation in _REVERSING_Y)
    return size, (left, top, left + width, top + height)


def _tiff_tag(image: Image.Image, tag: int) -> Any:
    return image.tag_v2.get(tag) if isinstance(image, TiffImagePlugin.TiffImageFile) else None


def _has_wide_samples(image: ImageFile.ImageFile) -> bool:
    """Whether the file of an image that is not loaded yet has over 8 bits per channel."""
    if image.format == "PNG":
        return ";16" in str(image.tile[0][3])
    if image.format == "PPM":
        return image.tile[0][0] != "raw" and image.tile[0][3][-1] > WHITE_8  # type: ignore[index, operator]
    return max(_tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE) or [8]) > 8


def _color_levels(contents: bytes) -> np.ndarray | None:
    """Decode 16-bit color, or return None if only the high bytes can be had.

    Pillow keeps each sample's high byte. Told the opposite byte order, it keeps the low one.
    """
    high, low = _open(contents), _open(contents)
    codec, *_, arguments = low.tile[0]
    is_planar = _tiff_tag(low, TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    if is_planar and codec == "raw":
        raise Error("it is a 16-bit TIFF with a plane for each color; save it interleaved")
    raw_mode, *rest = [arguments] if isinstance(arguments, str) else arguments  # type: ignore[misc]
    layout, _, order = raw_mode.partition(";16")
    if is_planar or layout not in ("RGB", "RGBA", "RGBX") or not order:
        return None
    swapped = f"{layout};16{_OTHER_BYTE_ORDER[order]}"
    tile_type: Any = getattr(type(low.tile[0]), "_make", tuple)  # A plain tuple before Pillow 11.
    low.tile = [tile_type((*tile[:3], (swapped, *rest) if rest else swapped)) for tile in low.tile]
    high_bytes, low_bytes = (np.asarray(ImageOps.exif_transpose(x), U16) for x in (high, low))
    return (high_bytes << 8 | low_bytes).astype(F32)


def _from_levels(levels: np.ndarray, white: int | None, channels: int) -> DecodedImage:
    """Convert gray, RGB or RGBA levels to the wanted channels, as `_convert` does for 8 bits."""
    color, alpha = levels[..., :3], levels[..., 3:]
    if channels == 4 and not white:
        raise Error("its values have no fixed range, so it cannot be given an alpha channel")
    if white and alpha.size and channels != 4:
        color = white + (color - white) * (alpha / white)
    if color.shape[-1] == 3 and channels == 1:
        color = (color * np.asarray(_LUMA, F32)).sum(-1, keepdims=True)
    elif color.shape[-1] == 1 and channels > 1:
        color = color.repeat(3, -1)
    if channels == 4:
        color = np.dstack([color, alpha if alpha.size else np.full_like(color[..., :1], white)])
    height, width, _ = color.shape
    return DecodedImage(color, (width, height), (0, 0, width, height), white)


def _convert(image: Image.Image, mode: str) -> Image.Image:
    try:
        if image.has_transparency_data and mode != "RGBA":
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == mode else image.convert(mode)
    except ValueError:
        raise Error(f"its colors are {image.mode}, which cannot be converted to {mode}") from None
