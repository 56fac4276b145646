"""Split a column into blocks: arrays of the rows whose cells have one shape.

Arrow and NumPy columns are converted whole. Only Python objects and files are taken cell by cell.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emery.base.dtypes import FLOATS
from emery.base.errors import DimensionMismatchError, Error
from emery.batch._arrow_types import LISTS, is_binary, is_number
from emery.batch._numbers import parse_cell, parse_numbers

_TEXT = (pa.string(), pa.large_string())
_NULL, _RAGGED = "it holds a null", "its lists differ in length"


class Block(NamedTuple):
    """The numbers of some rows, in ascending order, and an array with their cells on axis 0."""

    rows: np.ndarray
    values: np.ndarray


Fail = Callable[[Iterable[int], Error], None]  # Records the error of some rows.


class ColumnSplitter(NamedTuple):
    """Splits columns for an input of type `dtype`.

    Attributes:
        read_file: converts a cell of bytes. Up to `threads` calls of it run at once.
        decimal_comma: whether numbers that are given as text have a comma for their point.
    """

    dtype: np.dtype
    read_file: Callable[[bytes], np.ndarray]
    threads: int
    decimal_comma: bool
    fail: Fail

    def split(self, column: Any) -> Iterator[Block]:
        """Yield blocks that hold all rows but those that have failed."""
        rows = np.arange(len(column))
        if isinstance(column, np.ndarray) and column.dtype.kind not in "OS":
            return iter([Block(rows, column)])
        if isinstance(column, pa.ChunkedArray):
            column = _as_array(column)
        if not isinstance(column, pa.Array) and type(column[0]) in (str, int, float):
            with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
                column = pa.array(column)  # It fails if the cells are of mixed types.
        if isinstance(column, pa.Array):
            return self._split_arrow(column, rows, ())
        return self._split_cells(column, rows)

    def _split_arrow(self, array: pa.Array, rows: np.ndarray, shape: tuple) -> Iterator[Block]:
        """Split the elements at one depth of nesting, of which each row has `shape`."""
        array = _unwrap(array)
        if array.type in _TEXT and not self.dtype.hasobject:
            array, is_other = parse_numbers(text := array, self.dtype, self.decimal_comma)
            if is_other is not None:
                has_other = is_other.reshape(len(rows), -1).any(1)
                cells = _select(text, np.flatnonzero(has_other), shape).to_numpy(False)
                yield from self._split_cells(cells.reshape(-1, *shape), rows[has_other])
                array, rows = _select(array, np.flatnonzero(~has_other), shape), rows[~has_other]
        may_be_numbers = is_number(array.type) or pa.types.is_null(array.type)
        if array.null_count and self.dtype in FLOATS and may_be_numbers:
            array = array.cast(pa.float64(), safe=False).fill_null(math.nan)
        elif array.null_count:
            has_null = _by_row(array.is_null(), rows).any(1)
            self.fail(rows[has_null], Error(_NULL))
            array, rows = _select(array, np.flatnonzero(~has_null), shape), rows[~has_null]
        if not len(rows):
            return
        if isinstance(array.type, LISTS):
            yield from self._split_lists(array, rows, shape)
            return
        is_tensor = isinstance(array, pa.FixedShapeTensorArray)
        values = array.to_numpy_ndarray() if is_tensor else array.to_numpy(zero_copy_only=False)
        values = values.reshape(len(rows), *shape, *values.shape[1:])
        if values.dtype.hasobject and array.type not in _TEXT:
            yield from self._split_cells(values, rows)
        else:
            yield Block(rows, values)

    def _split_lists(self, array: pa.Array, rows: np.ndarray, shape: tuple) -> Iterator[Block]:
        lengths = _by_row(pc.list_value_length(array), rows)
        longest = lengths.max(1, initial=0)
        is_ragged = (lengths != longest[:, None]).any(1)
        self.fail(rows[is_ragged], DimensionMismatchError(_RAGGED))
        for group in positions_by_key(np.where(is_ragged, -1, longest)):
            if not is_ragged[group[0]]:
                lists = array if len(group) == len(rows) else _select(array, group, shape)
                inner = (*shape, int(longest[group[0]]))
                yield from self._split_arrow(lists.flatten(), rows[group], inner)

    def _split_cells(self, cells: Sequence[Any] | np.ndarray, rows: np.ndarray) -> Iterator[Block]:
        if self.threads > 1 and not self.dtype.hasobject and any(map(_is_file, cells)):
            with ThreadPoolExecutor(self.threads) as pool:
                arrays = list(pool.map(self._try_cell, cells))
        else:
            arrays = list(map(self._try_cell, cells))
        groups: dict[tuple, list[int]] = {}
        for position, array in enumerate(arrays):
            if isinstance(array, Error):
                self.fail([rows[position]], array)
            else:
                groups.setdefault((array.shape, array.dtype.kind), []).append(position)
        for group in groups.values():
            members: Any = [arrays[position] for position in group]
            yield Block(rows[group], np.stack(members))

    def _try_cell(self, cell: Any) -> np.ndarray | Error:
        try:
            if isinstance(cell, dict):
                cell = cell.get("bytes", cell)
            if isinstance(cell, bytes) and not self.dtype.hasobject:
                return self.read_file(cell)
            return self._to_array(cell)
        except Error as error:
            return error.with_traceback(None)
        except RecursionError:
            return DimensionMismatchError("its lists are nested too deeply")

    def _to_array(self, cell: Any) -> np.ndarray:
        if isinstance(cell, str) and not self.dtype.hasobject:
            cell = parse_cell(cell, self.decimal_comma)
        if cell is None or type(cell).__name__ == "NAType":  # That is pandas's null.
            if self.dtype not in FLOATS:
                raise Error(_NULL)
            return np.array(math.nan)
        if isinstance(cell, str | bytes):
            return np.array(cell, object)
        try:
            array = np.asarray(cell)
            if array.ndim and array.dtype.kind in "OUS":
                array = np.array([self._to_array(item) for item in cell])
        except ValueError:
            raise DimensionMismatchError(_RAGGED) from None
        return array


def positions_by_key(keys: np.ndarray) -> list[np.ndarray]:
    """Group the positions of equal integers. Each group is in ascending order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def holds_files(column: Any) -> bool:
    """Whether a column's cells are the bytes of files, which take far more memory once decoded."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        is_plain = is_number(column.type) or column.type in _TEXT
        return not is_plain and is_binary(_unwrap(_as_array(column[:1])).type)
    return getattr(column, "dtype", np.dtype(object)).kind in "OS" and any(map(_is_file, column))


def _as_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _is_file(cell: Any) -> bool:
    return isinstance(cell, bytes | dict)


def _unwrap(array: pa.Array) -> pa.Array:
    """Take off the encodings that do not change what the values are."""
    if isinstance(array, pa.DictionaryArray):
        return _unwrap(array.dictionary_decode())
    if isinstance(array, pa.StructArray) and "bytes" in array.type.names:
        return pc.struct_field(array, "bytes")  # How Hugging Face's data sets hold files.
    if pa.types.is_decimal(array.type):
        return array.cast(pa.float64())
    return array.cast(pa.large_string()) if array.type == pa.string_view() else array


def _by_row(array: pa.Array, rows: np.ndarray) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False).reshape(len(rows), len(array) // len(rows))


def _select(array: pa.Array, positions: np.ndarray, shape: tuple) -> pa.Array:
    """Take the elements of the rows at `positions`, where each row has `shape`."""
    count = math.prod(shape)
    return array.take((positions[:, None] * count + np.arange(count)).ravel())
