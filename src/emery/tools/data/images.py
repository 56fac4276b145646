"""Decode an image, and prepare it for one of a model's inputs."""

import io
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from emery.base.dtypes import F32, FLOATS, INTEGERS, short_name
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, Error, LimitError

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MOST_PIXELS = 2**27

Axes = Sequence[int | None]  # None is free.


@dataclass(frozen=True)
class ImageOptions:
    """How an image becomes an input. What is left out follows from the input's type.

    Attributes:
        resize: height and width to stretch to, or one length for the shorter side, after which
            the middle is cut out to the input's own size, or else to a square.
        layout: "nchw" or "nhwc".
        scale: multiplies levels of 0 to 255. It is 1/255 for floats, and 1 for integers.
        mean, std: then subtracted and divided by; one number, or one for each channel.
        bgr: blue comes first.
    """

    resize: int | tuple[int, int] | None = None
    layout: str | None = None
    scale: float | None = None
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    bgr: bool = False

    def __post_init__(self) -> None:
        if self.layout not in (None, "nchw", "nhwc"):
            raise Error(f"the layout is 'nchw' or 'nhwc', not {self.layout!r}")
        sides = np.ravel(1 if self.resize is None else self.resize)
        if sides.size > 2 or sides.dtype.kind != "i" or not (sides > 0).all():
            raise Error(f"resize is a length, or a height and a width, not {self.resize!r}")
        numbers = np.hstack([self.mean, self.std, self.scale or 1])
        if not np.isfinite(numbers).all() or not np.all(self.std):
            raise Error("scale, mean and std must be finite, and std not zero")


class ImageReader:
    """For an input with channels, height and width, perhaps after a batch; or a gray one."""

    def __init__(
        self, name: str, dtype: np.dtype, axes: Axes | None, options: ImageOptions
    ) -> None:
        self._dtype, self._options = dtype, options
        if dtype not in FLOATS | INTEGERS:
            raise DtypeMismatchError(f"input {name!r} is {short_name(dtype)}, and takes no image")
        axes = [None] * 4 if axes is None else list(axes)
        self._rank = len(axes)
        is_gray = self._rank == 2 or (self._rank == 3 and _is_batch_of_gray(axes))
        first, middle, last = [1, *axes[-2:]] if is_gray else ([None] * 3 + axes)[-3:]
        looks_last = last in _MODES and (first not in _MODES or (last, first) == (3, 4))
        is_last = options.layout == "nhwc" if options.layout else looks_last
        self._is_last = is_last and not is_gray
        channels, *self._size = (last, first, middle) if self._is_last else (first, middle, last)
        self._channels = channels or 3
        if not 2 <= self._rank <= 4 or self._channels not in _MODES:
            raise DimensionMismatchError(
                f"input {name!r} has the axes {axes}, so it takes no image"
                + f" laid out as {options.layout}" * bool(options.layout)
            )
        if {np.size(options.mean), np.size(options.std)} - {1, self._channels}:
            raise Error(f"mean and std need one number, or {self._channels} for input {name!r}")

    def read(self, stored: bytes | str | os.PathLike[str]) -> np.ndarray:
        """From a file or its contents, with all the input's axes."""
        options, image = self._options, self._resized(_decoded(stored, _MODES[self._channels]))
        pixels = np.atleast_3d(np.asarray(image, F32))
        if options.bgr and self._channels > 1:
            pixels[..., :3] = pixels[..., 2::-1]
        usual = 1 / 255 if self._dtype in FLOATS else 1
        pixels *= usual if options.scale is None else options.scale
        pixels = (pixels - np.asarray(options.mean, F32)) / np.asarray(options.std, F32)
        if self._dtype in INTEGERS:
            limits, pixels = np.iinfo(self._dtype), pixels.round()
            if pixels.min() < limits.min or pixels.max() > limits.max:
                raise Error(
                    f"its levels do not fit {short_name(self._dtype)}; give a mean or scale"
                )
        pixels = pixels if self._is_last else pixels.transpose(2, 0, 1)
        return np.ascontiguousarray(pixels, self._dtype).reshape((1, *pixels.shape)[-self._rank :])

    def _resized(self, image: Image.Image) -> Image.Image:
        resize, (height, width) = self._options.resize, self._size
        box = None
        if isinstance(resize, int):
            height, width, ratio = height or resize, width or resize, min(image.size) / resize
            margins = (image.width - width * ratio) / 2, (image.height - height * ratio) / 2
            if min(margins) < -1e-6:
                raise Error(f"a shorter side of {resize} cannot fill {height} by {width} pixels")
            left, top = (max(margin, 0) for margin in margins)
            box = left, top, image.width - left, image.height - top
        elif resize:
            height, width = resize
        elif height or width:
            ratio = height / image.height if height else (width or 1) / image.width
            height, width = (
                given or max(round(own * ratio), 1)
                for given, own in ((height, image.height), (width, image.width))
            )
        size = width or image.width, height or image.height
        if math.prod(size) > _MOST_PIXELS:
            raise LimitError(f"an image may have at most {_MOST_PIXELS:,} pixels")
        return image.resize(size, Image.Resampling.BILINEAR, box)


def _is_batch_of_gray(axes: Axes) -> bool:
    return axes[0] is None and axes[2] is not None and axes[2] not in _MODES


def _decoded(stored: bytes | str | os.PathLike[str], mode: str) -> Image.Image:
    """Upright, in eight bits, and on white where it is transparent."""
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(
                io.BytesIO(stored) if isinstance(stored, bytes) else stored, "r", formats
            ) as file,
        ):
            if file.width * file.height > _MOST_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise LimitError(f"an image may have at most {_MOST_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Error("it is not an image") from None
    except Exception as error:  # A damaged file fails in whichever decoder it reaches.
        raise Error(f"the image cannot be read: {error}") from None
    if image.mode == "F":
        raise Error("the image holds floats, whose range is unknown; give it as an array")
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
