"""Decode an image, and prepare it for one of a model's inputs."""

import io
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from emery.base.dtypes import F32, FLOATS, INTEGERS, U8, short_name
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
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's mode for each channel count.
_MAX_PIXELS = 2**27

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
        looks_nhwc = last in _MODES and (first not in _MODES or (last, first) == (3, 4))
        is_nhwc = options.layout == "nhwc" if options.layout else looks_nhwc
        self._is_last = is_nhwc and not is_gray  # NHWC. Pickled Predictors hold this name.
        channels, *self._size = (last, first, middle) if self._is_last else (first, middle, last)
        self._channels = channels or 3
        if not 2 <= self._rank <= 4 or self._channels not in _MODES:
            raise DimensionMismatchError(
                f"input {name!r} has the axes {axes}, so it takes no image"
                + f" laid out as {options.layout}" * bool(options.layout)
            )
        if {np.size(options.mean), np.size(options.std)} - {1, self._channels}:
            raise Error(f"mean and std need one number, or {self._channels} for input {name!r}")

    def read(self, source: bytes | str | os.PathLike[str]) -> np.ndarray:
        """Read an image from a path or a file's bytes, as an array of the input's rank."""
        options = self._options
        image = self._resize(_decode(source, _MODES[self._channels]))
        pixels = np.atleast_3d(np.asarray(image, F32))
        if options.bgr and self._channels > 1:
            pixels[..., :3] = pixels[..., 2::-1]
        default_scale = 1 / 255 if self._dtype in FLOATS else 1
        pixels *= default_scale if options.scale is None else options.scale
        pixels = (pixels - np.asarray(options.mean, F32)) / np.asarray(options.std, F32)
        if self._dtype in INTEGERS:
            pixels = pixels.round()
            limits = np.iinfo(self._dtype)
            if pixels.min() < limits.min or pixels.max() > limits.max:
                raise Error(
                    f"its pixel values do not fit {short_name(self._dtype)}; give a mean or scale"
                )
        pixels = pixels if self._is_last else pixels.transpose(2, 0, 1)
        return np.ascontiguousarray(pixels, self._dtype).reshape((1, *pixels.shape)[-self._rank :])

    def _resize(self, image: Image.Image) -> Image.Image:
        """Resize and crop as the options say, or else resize to the input's static sizes."""
        resize = self._options.resize
        height, width = self._size
        box = None
        if isinstance(resize, int):
            height, width = height or resize, width or resize
            ratio = min(image.size) / resize
            crops = (image.width - width * ratio) / 2, (image.height - height * ratio) / 2
            if min(crops) < -1e-6:
                raise Error(f"a shorter side of {resize} cannot fill {height} by {width} pixels")
            left, top = (max(crop, 0) for crop in crops)
            box = left, top, image.width - left, image.height - top
        elif resize:
            height, width = resize
        elif height or width:
            ratio = height / image.height if height else (width or 1) / image.width
            height, width = (
                given or max(round(actual * ratio), 1)
                for given, actual in ((height, image.height), (width, image.width))
            )
        size = width or image.width, height or image.height
        if math.prod(size) > _MAX_PIXELS:
            raise LimitError(f"an image may have at most {_MAX_PIXELS:,} pixels")
        return image.resize(size, Image.Resampling.BILINEAR, box)


def _is_grayscale_batch(axes: Axes) -> bool:
    """Whether three axes look like batch, height and width, with no channel axis."""
    return axes[0] is None and axes[2] is not None and axes[2] not in _MODES


def _decode(source: bytes | str | os.PathLike[str], mode: str) -> Image.Image:
    """Decode to 8 bits per channel, applying EXIF orientation and flattening alpha onto white.

    The mode "RGBA" keeps its alpha channel.
    """
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(
                io.BytesIO(source) if isinstance(source, bytes) else source, "r", formats
            ) as file,
        ):
            if file.width * file.height > _MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise LimitError(f"an image may have at most {_MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Error("it is not an image") from None
    except Exception as error:  # A damaged file fails in whichever decoder it reaches.
        raise Error(f"the image cannot be read: {error}") from None
    if image.mode == "F":
        raise Error("the image holds floats, whose range is unknown; give it as an array")
    if image.mode.startswith("I"):  # 16 bits per pixel; 65535 / 257 is 255.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(U8))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
