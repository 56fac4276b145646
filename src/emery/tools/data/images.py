"""Prepare an image for one of a model's inputs: its size, levels and layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from emery.base.dtypes import F32, FLOATS, INTEGERS, short_name
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, Error
from emery.tools.data.casts import cast_numbers
from emery.tools.data.image_decoding import (
    MAX_PIXELS,
    MODES,
    WHITE_8,
    DecodedImage,
    decode_image,
    too_many_pixels_error,
)

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jfi", ".jif", ".pjp", ".pjpeg", ".mpo"),
    *(".png", ".apng", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm"),
    *(".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".jpf", ".jpx"),
}

Axes = Sequence[int | None]  # None is a dynamic axis.


@dataclass(frozen=True)
class ImageOptions:
    """Preprocessing of an image for an input. What is omitted is inferred from the input's type.

    Attributes:
        resize: height and width to stretch to, or one length for the shorter side, after which
            the image is center-cropped to the input's own size, or else to a square.
        layout: "nchw" or "nhwc".
        scale: the factor for pixel values of 0 to 255; by default 1/255 for floats, 1 for integers.
        mean, std: normalization after scaling, `(x - mean) / std`; one number, or one per channel.
        bgr: whether to order the channels BGR instead of RGB.
        letterbox: whether to fit the whole image in the size, centered and with its aspect ratio.
        fill: the gray level of a letterbox's margins, from 0 to 255.
    """

    resize: int | tuple[int, int] | None = None
    layout: str | None = None
    scale: float | None = None
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    bgr: bool = False
    letterbox: bool = False
    fill: int = 114

    def __post_init__(self) -> None:
        if self.layout not in (None, "nchw", "nhwc"):
            raise Error(f"the layout is 'nchw' or 'nhwc', not {self.layout!r}")
        sides = np.ravel(1 if self.resize is None else self.resize)
        if sides.size > 2 or sides.dtype.kind != "i" or not (sides > 0).all():
            raise Error(f"resize is a length, or a height and a width, not {self.resize!r}")
        numbers = np.hstack([self.mean, self.std, self.scale or 1])
        if not np.isfinite(numbers).all() or not np.all(self.std):
            raise Error("scale, mean and std must be finite, and std not zero")
        if self.fill not in range(WHITE_8 + 1):
            raise Error(f"fill is a gray level from 0 to 255, not {self.fill!r}")


class _Placement(NamedTuple):
    """The middle `crop` of an image is resized to `size`, and centered on `canvas`.

    Each is a width and a height.
    """

    crop: tuple[float, float]
    size: tuple[int, int]
    canvas: tuple[int, int]


class ImageReader:
    """Decodes and preprocesses images for one input.

    The input has channel, height and width axes, or only the last two for grayscale, and perhaps a
    batch axis before them. Unless the options give the layout, it is inferred from the axes.
    """

    def __init__(
        self, name: str, dtype: np.dtype, axes: Axes | None, options: ImageOptions
    ) -> None:
        self._dtype, self._options = dtype, options
        if dtype not in FLOATS | INTEGERS:
            raise DtypeMismatchError(f"input {name!r} is {short_name(dtype)}, and takes no image")
        axes = [None] * 4 if axes is None else list(axes)
        self._rank = len(axes)
        is_gray = self._rank == 2 or (self._rank == 3 and _is_grayscale_batch(axes))
        first, middle, last = [1, *axes[-2:]] if is_gray else ([None] * 3 + axes)[-3:]
        looks_nhwc = last in MODES and (first not in MODES or (last, first) == (3, 4))
        is_nhwc = options.layout == "nhwc" if options.layout else looks_nhwc
        self._is_nhwc = is_nhwc and not is_gray
        channels, *self._size = (last, first, middle) if self._is_nhwc else (first, middle, last)
        self._channels = channels or 3
        if not 2 <= self._rank <= 4 or self._channels not in MODES:
            raise DimensionMismatchError(
                f"input {name!r} has the axes {axes}, so it takes no image"
                + f" laid out as {options.layout}" * bool(options.layout)
            )
        if {np.size(options.mean), np.size(options.std)} - {1, self._channels}:
            raise Error(f"mean and std need one number, or {self._channels} for input {name!r}")
        if options.letterbox and not options.resize and not all(self._size):
            raise Error(f"input {name!r} has no fixed size for a letterbox; give one to resize to")

    def read(self, contents: bytes) -> np.ndarray:
        """Read an image file's contents, as an array of the input's rank."""
        image = decode_image(contents, self._channels, self._reduction)
        placement = self._place(image.size)
        pixels = _resize(image, placement)
        if placement.canvas != placement.size:
            fill = self._options.fill * (image.white or WHITE_8) / WHITE_8
            pixels = _center(pixels, placement.canvas, fill)
        if self._options.bgr and self._channels > 1:
            pixels[..., :3] = pixels[..., 2::-1]
        pixels = self._normalize(pixels, image)
        pixels = pixels if self._is_nhwc else pixels.transpose(2, 0, 1)
        return np.ascontiguousarray(pixels, self._dtype).reshape((1, *pixels.shape)[-self._rank :])

    def _reduction(self, size: tuple[int, int]) -> float:
        crop, resized, _ = self._place(size)
        return min(crop[0] / resized[0], crop[1] / resized[1])

    def _place(self, size: tuple[int, int]) -> _Placement:
        """Resize and crop as the options say, or else resize to the input's static sizes."""
        resize, (height, width) = self._options.resize, self._size
        if isinstance(resize, int):
            height, width = height or resize, width or resize
        elif resize:
            height, width = resize
        ratio = height / size[1] if height else width / size[0] if width else 1
        scaled = _scale(size, ratio)
        canvas = width or scaled[0], height or scaled[1]
        if math.prod(canvas) > MAX_PIXELS:
            raise too_many_pixels_error()
        if self._options.letterbox:
            return _Placement(size, _scale(size, min(np.divide(canvas, size))), canvas)
        if not isinstance(resize, int):
            return _Placement(size, canvas, canvas)
        crop = canvas[0] * min(size) / resize, canvas[1] * min(size) / resize
        if min(np.subtract(size, crop)) < -1e-6:
            raise Error(f"a shorter side of {resize} cannot fill {height} by {width} pixels")
        return _Placement(crop, canvas, canvas)

    def _normalize(self, pixels: np.ndarray, image: DecodedImage) -> np.ndarray:
        """Scale and shift the levels, and check that the input's dtype holds the results."""
        options, dtype = self._options, self._dtype
        takes_levels = dtype in INTEGERS and dtype.itemsize > 1
        if image.is_truncated and takes_levels:
            raise Error("only 8 of its 16 bits can be read in this form; save it as an RGB PNG")
        scale = 1 / WHITE_8 if dtype in FLOATS and image.white else 1
        scale = scale if options.scale is None else options.scale
        pixels *= scale if takes_levels or not image.white else scale * WHITE_8 / image.white
        pixels = (pixels - np.asarray(options.mean, F32)) / np.asarray(options.std, F32)
        converted, misfits = cast_numbers(pixels.round() if dtype in INTEGERS else pixels, dtype)
        if misfits.any():
            raise Error(f"its pixel values do not fit {short_name(dtype)}; give a mean or scale")
        return converted


def _is_grayscale_batch(axes: Axes) -> bool:
    """Whether three axes look like batch, height and width, with no channel axis."""
    return axes[0] not in MODES and axes[2] is not None and axes[2] not in MODES


def _scale(size: tuple[int, int], ratio: float) -> tuple[int, int]:
    return max(round(size[0] * ratio), 1), max(round(size[1] * ratio), 1)


def _resize(image: DecodedImage, placement: _Placement) -> np.ndarray:
    """Crop and resize to floats of shape [height, width, channel]."""
    start, end = np.reshape(image.box, (2, 2))
    margin = np.maximum(np.subtract(image.size, placement.crop), 0) / 2 * (end - start) / image.size
    box = (*(start + margin).tolist(), *(end - margin).tolist())

    def resize(pixels: Image.Image) -> np.ndarray:
        return np.array(pixels.resize(placement.size, Image.Resampling.BILINEAR, box), F32)

    if isinstance(image.pixels, Image.Image):
        return np.atleast_3d(resize(image.pixels))
    if placement.size == placement.crop == image.size:  # f32 would round 32-bit integers.
        return image.pixels
    planes = np.moveaxis(image.pixels, -1, 0)
    return np.dstack([resize(Image.fromarray(plane.astype(F32))) for plane in planes])


def _center(pixels: np.ndarray, canvas: tuple[int, int], fill: float) -> np.ndarray:
    spare = canvas[1] - pixels.shape[0], canvas[0] - pixels.shape[1], 0
    return np.pad(pixels, [(n // 2, n - n // 2) for n in spare], constant_values=fill)
