"""ImageDecoder: decode an image file that is given as a tensor of bytes."""

import io

import numpy as np
from numpy import ndarray

from emery.base.dtypes import U8, DtypeSet
from emery.base.errors import LimitError
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops import costs
from emery.ops.checks import check_choice, check_rank, common_dtype
from emery.ops.registry import operator

_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}
# Only the formats that ONNX lists: some of Pillow's other decoders run external programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


def _image_type(context: InferenceContext, encoded: Value, *, pixel_format: str) -> TensorType:
    check_choice("pixel_format", pixel_format, list(_CHANNELS))
    check_rank(encoded, 1, 1)
    common_dtype([encoded], DtypeSet("u8"))
    return TensorType(U8, (*context.data_dependent_shape(2), _CHANNELS[pixel_format]))


@operator("ImageDecoder", _image_type, cost=costs.unbounded)
def image_decoder(encoded: ndarray, *, pixel_format: str = "RGB") -> ndarray:
    """Decode with Pillow. Invalid data gives an empty image, as ONNX specifies."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            pixels = np.asarray(image.convert("L" if pixel_format == "Grayscale" else "RGB"))
    except Image.DecompressionBombError as error:
        raise LimitError(str(error)) from None
    except (OSError, ValueError, SyntaxError):
        return np.empty((0, 0, _CHANNELS[pixel_format]), U8)
    return pixels[..., ::-1] if pixel_format == "BGR" else np.atleast_3d(pixels)
