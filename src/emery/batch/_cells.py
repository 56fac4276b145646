"""Convert a column's cells to arrays for one input."""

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
    """Return a column as an indexable sequence of cells.

    An Arrow column becomes one NumPy array if it can. Otherwise it becomes one-row slices, so that
    a bad cell fails only its own row, in `_convert_cell`.
    """
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if not isinstance(column, pa.Array):
        return column
    try:
        return _arrow_to_numpy(column)
    except Error:
        return [column.slice(row, 1) for row in range(len(column))]


def _arrow_to_numpy(array: pa.Array) -> np.ndarray:
    """Convert an Arrow array to NumPy. Raise if it has nulls or ragged lists."""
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


def _convert_cell(cell: Any) -> Any:
    """Convert one cell to a NumPy array, or to bytes if it holds an encoded image."""
    if isinstance(cell, pa.Array):
        cell = _arrow_to_numpy(cell)[0]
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
        return np.array([_convert_cell(item) for item in cell])
    except ValueError:
        raise DimensionMismatchError(_RAGGED) from None


class InputCells:
    """Converts one row's cells to an array with the dtype and rank of a model's input.

    If the model has a batch axis (`has_rows`), that axis has length 1.
    """

    def __init__(self, item: TensorInfo, has_rows: bool, image: ImageOptions) -> None:
        # Released pickles hold these attributes' names.
        self._item, self._image, self._has_rows = item, image, has_rows
        self._axes = [size if isinstance(size, int) else None for size in item.shape or ()]

    @cached_property
    def images(self) -> ImageReader:
        """The reader for cells that hold encoded images."""
        axes = [None, *self._axes[1:]] if self._has_rows else self._axes
        return ImageReader(self._item.name, self._item.dtype, axes or None, self._image)

    def array(self, cells: Sequence[Any]) -> np.ndarray:
        """Convert a row's cells to the input's array. Several are flattened and concatenated."""
        parts = list(map(_convert_cell, cells))
        if isinstance(parts[0], bytes) and len(parts) == 1 and not self._item.dtype.hasobject:
            return self.images.read(parts[0])
        parts = [self._cast(np.asarray(part)) for part in parts]
        return self._reshape(parts[0] if len(parts) == 1 else np.concatenate(parts, None))

    def _cast(self, array: np.ndarray) -> np.ndarray:
        """Cast to the input's dtype. Raise if an integer would change or a float overflow."""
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
            fits = converted == array
        else:
            fits = np.isfinite(converted) == np.isfinite(array)
        if not fits.all():
            raise DtypeMismatchError(f"{array[~fits].flat[0]} does not fit {short_name(dtype)}")
        return converted

    def _reshape(self, array: np.ndarray) -> np.ndarray:
        """Reshape to the input's rank, by adding or dropping axes of length 1.

        A flat list may also be reshaped to a static shape with as many elements.
        """
        if self._item.shape is None or (not self._has_rows and array.ndim == len(self._axes)):
            return array
        wanted = [1, *self._axes[1:]] if self._axes else []
        if None not in wanted and math.prod(filter(None, wanted)) == array.size:
            non_unit = [size for size in array.shape if size != 1]
            if len(non_unit) < 2 or non_unit == [size for size in wanted if size != 1]:
                return array.reshape(tuple(filter(None, wanted)))
        shape = (1,) * (len(wanted) - array.ndim) + array.shape
        if len(shape) != len(wanted) or any(
            size not in (None, actual) for size, actual in zip(wanted, shape, strict=True)
        ):
            row = ", ".join(map(str, self._item.shape[1:]))
            raise DimensionMismatchError(f"it has shape {list(array.shape)}, not [{row}]")
        return array.reshape(shape)
