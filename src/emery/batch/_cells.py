"""From a column's cells to one input's arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emery.api.dims import TensorInfo
from emery.base.dtypes import BOOLEANS, INTEGERS, short_name
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, Error
from emery.base.locks import cached_property
from emery.tools.data.images import ImageOptions, ImageReader

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_RAGGED = "its lists differ in length"


def cells_of(column: Any) -> Any:
    """Rows of Arrow that cannot all be converted at once are left for `_plain`."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if not isinstance(column, pa.Array):
        return column
    try:
        return _dense(column)
    except Error:
        return [column.slice(row, 1) for row in range(len(column))]


def _dense(array: pa.Array) -> np.ndarray:
    shape = [len(array)]
    while not array.null_count:
        if isinstance(array, pa.FixedShapeTensorArray):
            tensors = array.to_numpy_ndarray()
            return tensors.reshape(*shape, *tensors.shape[1:])
        if isinstance(array, pa.DictionaryArray):
            array = array.dictionary_decode()
        elif isinstance(array, pa.StructArray) and "bytes" in array.type.names:
            array = pc.struct_field(array, "bytes")  # How Hugging Face's data sets hold images.
        elif pa.types.is_decimal(array.type):
            array = array.cast(pa.float64())
        elif isinstance(array.type, _LISTS):
            if len(lengths := pc.list_value_length(array).unique().to_pylist()) > 1:
                raise DimensionMismatchError(_RAGGED)
            array, shape = array.flatten(), [*shape, sum(lengths)]
        else:
            values = array.to_numpy(zero_copy_only=False)
            return values.reshape(*shape, *values.shape[1:])
    raise Error("it holds a null")


def _plain(cell: Any) -> Any:
    """An array, or bytes."""
    if isinstance(cell, pa.Array):
        cell = _dense(cell)[0]
    if isinstance(cell, dict):
        cell = cell.get("bytes", cell)
    if cell is None:
        raise Error("it holds a null")
    if isinstance(cell, bytes):
        return cell
    is_nested = isinstance(cell, np.ndarray) and cell.dtype.hasobject and cell.ndim
    if not is_nested and not isinstance(cell, list):
        return np.asarray(cell)
    try:
        return np.array([_plain(item) for item in cell])
    except ValueError:
        raise DimensionMismatchError(_RAGGED) from None


class InputCells:
    """Gives arrays with all the axes of `item`. If it `has_rows`, the first of them is 1."""

    def __init__(self, item: TensorInfo, has_rows: bool, image: ImageOptions) -> None:
        self._item, self._image, self._has_rows = item, image, has_rows
        self._axes = [size if isinstance(size, int) else None for size in item.shape or ()]

    @cached_property
    def images(self) -> ImageReader:
        axes = [None, *self._axes[1:]] if self._has_rows else self._axes
        return ImageReader(self._item.name, self._item.dtype, axes or None, self._image)

    def array(self, cells: Sequence[Any]) -> np.ndarray:
        """Several cells lie side by side."""
        parts = list(map(_plain, cells))
        if isinstance(parts[0], bytes) and len(parts) == 1 and not self._item.dtype.hasobject:
            return self.images.read(parts[0])
        parts = [self._converted(np.asarray(part)) for part in parts]
        return self._shaped(parts[0] if len(parts) == 1 else np.concatenate(parts, None))

    def _converted(self, array: np.ndarray) -> np.ndarray:
        dtype = self._item.dtype
        if array.dtype.kind not in ("USO" if dtype.hasobject else "biuf") and array.size:
            raise DtypeMismatchError(f"it holds {array.dtype}, not {short_name(dtype)}")
        if array.dtype == dtype:
            return array
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.hasobject or not array.size:
            return converted
        if dtype in INTEGERS | BOOLEANS:
            is_kept = converted == array
        else:
            is_kept = np.isfinite(converted) == np.isfinite(array)
        if not is_kept.all():
            raise DtypeMismatchError(f"{array[~is_kept].flat[0]} does not fit {short_name(dtype)}")
        return converted

    def _shaped(self, array: np.ndarray) -> np.ndarray:
        """Only axes of one are added or dropped, but a flat list is folded to a fixed shape."""
        if self._item.shape is None or (not self._has_rows and array.ndim == len(self._axes)):
            return array
        wanted = [1, *self._axes[1:]][: len(self._axes)]
        if None not in wanted and math.prod(filter(None, wanted)) == array.size:
            long = [size for size in array.shape if size != 1]
            if len(long) < 2 or long == [size for size in wanted if size != 1]:
                return array.reshape(tuple(filter(None, wanted)))
        shape = (1,) * (len(wanted) - array.ndim) + array.shape
        if len(shape) != len(wanted) or any(
            size not in (None, own) for size, own in zip(wanted, shape, strict=True)
        ):
            row = ", ".join(map(str, self._item.shape[1:]))
            raise DimensionMismatchError(f"it has shape {list(array.shape)}, not [{row}]")
        return array.reshape(shape)
