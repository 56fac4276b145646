"""Convert the columns that feed one input to arrays of its dtype and rank."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from emery.api.dims import TensorInfo
from emery.base.dtypes import short_name
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, Error, list_names
from emery.batch._arrow_types import is_number
from emery.batch._blocks import Block, ColumnSplitter, Fail, positions_by_key
from emery.tools.data.arrays import read_bytes
from emery.tools.data.casts import cast_numbers
from emery.tools.data.images import ImageOptions
from emery.tools.data.media import Kind, MediaReader

Failures = dict[int, Error]  # The first error of each row that has one.


@dataclass(frozen=True)
class CellOptions:
    """How cells are read.

    Attributes:
        rate: the sample rate that sound is resampled to.
        decimal_comma: whether numbers that are given as text have a comma for their point.
        paths_of: if given, the cells are the paths of files of this kind.
    """

    image: ImageOptions = field(default_factory=ImageOptions)
    rate: int | None = None
    decimal_comma: bool = False
    paths_of: Kind | None = None


class InputCells:
    """Converts columns for one input. Up to `threads` files are decoded at once."""

    def __init__(self, item: TensorInfo, options: CellOptions, threads: int) -> None:
        self._item, self._options, self._threads = item, options, threads
        self._media = MediaReader(item, options.image, options.rate)
        if options.paths_of:
            self._media.check_takes(options.paths_of)

    def convert(self, columns: Sequence[tuple[str, Any]], failures: Failures) -> Iterator[Block]:
        """Yield blocks whose cells are feeds. Several columns are flattened and concatenated."""
        if len(columns) > 1 and (matrix := self._as_matrix([column for _, column in columns])):
            converted = [[matrix]]
        else:
            converted = [self._split(x, self._blaming([name], failures)) for name, x in columns]
        for rows, parts in align(converted, len(columns[0][1]), failures):
            if len(parts) > 1:
                parts = [np.concatenate([x.reshape(len(x), x[:1].size) for x in parts], 1)]
            try:
                shape = self._feed_shape(parts[0].shape[1:])
            except Error as error:
                self._blaming([name for name, _ in columns], failures)(rows, error)
            else:
                yield Block(rows, parts[0].reshape(len(rows), *shape))

    def _split(self, column: Any, fail: Fail) -> list[Block]:
        splitter = ColumnSplitter(
            self._item.dtype, self._read_file, self._threads, self._options.decimal_comma, fail
        )
        return list(filter(None, (self._cast(block, fail) for block in splitter.split(column))))

    def _as_matrix(self, columns: Sequence[Any]) -> Block | None:
        """Convert Arrow columns of scalars as one column for each type, or None if a cell fails.

        In a wide table, the fixed cost of each column would exceed that of its cells.
        """
        by_type: dict[pa.DataType, list[int]] = {}
        for position, column in enumerate(columns):
            if not isinstance(column, pa.ChunkedArray):
                return None
            by_type.setdefault(column.type, []).append(position)
        count, errors = len(columns[0]), list[int]()
        matrix = np.empty((count, len(columns)), self._item.dtype)
        for type_, positions in by_type.items():
            if not (is_number(type_) or type_ == pa.string()):
                return None
            joined = pa.concat_arrays([chunk for n in positions for chunk in columns[n].chunks])
            blocks = self._split(joined, lambda rows, error: errors.extend(rows))
            if errors or len(blocks) != 1 or blocks[0].values.ndim != 1:
                return None
            matrix[:, positions] = blocks[0].values.reshape(len(positions), count).T
        return Block(np.arange(count), matrix)

    def _blaming(self, names: list[str], failures: Failures) -> Fail:
        """Make a function that records errors, with the names of the columns that caused them."""

        def fail(rows: Iterable[int], error: Error) -> None:
            subject = "" if self._options.paths_of else f"column {list_names(names)}: "
            record_failure(failures, rows, type(error)(f"{subject}{error}"))

        return fail

    def _read_file(self, cell: bytes) -> np.ndarray:
        kind = self._options.paths_of
        return self._media.read(read_bytes(os.fsdecode(cell)) if kind else cell, kind)

    def _cast(self, block: Block, fail: Fail) -> Block | None:
        """Cast to the input's dtype. A row fails if an integer would change or a float overflow."""
        (rows, values), dtype = block, self._item.dtype
        if values.dtype == dtype:
            return block
        if values.dtype.kind not in ("USOT" if dtype.hasobject else "biuf") and values.size:
            fail(rows, DtypeMismatchError(f"it holds {values.dtype}, not {short_name(dtype)}"))
            return None
        if dtype.hasobject or not values.size:
            return Block(
                rows, values.astype(dtype) if values.size else np.empty(values.shape, dtype)
            )
        converted, misfits = cast_numbers(values, dtype)
        for position in np.flatnonzero(misfits.reshape(len(rows), -1).any(1)):
            value = values[position, ...][misfits[position, ...]].flat[0]
            fail([rows[position]], DtypeMismatchError(f"{value} does not fit {short_name(dtype)}"))
        return Block(rows, converted)

    def _feed_shape(self, cell: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape in which a cell is fed: as a batch of one if it can be, or whole."""
        if (axes := self._media.axes) is None:
            return cell
        for wanted in ([1, *axes[1:]] if axes else [], axes):
            if (shape := _fit(cell, wanted)) is not None:
                return shape
        row = ", ".join(map(str, (self._item.shape or ())[1:]))
        raise DimensionMismatchError(f"it has shape {list(cell)}, not [{row}]")


def record_failure(failures: Failures, rows: Iterable[int], error: Error) -> None:
    for row in rows:
        failures.setdefault(int(row), error)


def _fit(cell: tuple[int, ...], wanted: Sequence[int | None]) -> tuple[int, ...] | None:
    """Fit a shape by adding or dropping axes of length 1. A flat list also fits a static shape."""
    static = tuple(size for size in wanted if size is not None)
    if len(static) == len(wanted) and math.prod(static) == math.prod(cell):
        non_unit = [size for size in cell if size != 1]
        if len(non_unit) < 2 or non_unit == [size for size in static if size != 1]:
            return static
    shape = (1,) * (len(wanted) - len(cell)) + cell
    fits = len(shape) == len(wanted) and all(
        size in (None, actual) for size, actual in zip(wanted, shape, strict=True)
    )
    return shape if fits else None


def align(
    columns: Sequence[Sequence[Block]], count: int, failures: Mapping[int, Error]
) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Group the rows that have not failed, so that a group has one block of each column.

    Yield each group's rows, with their values in each column.
    """
    is_good = np.ones(count, bool)
    is_good[list(failures)] = False
    good = np.flatnonzero(is_good)
    keys, owners = np.zeros(len(good), int), {}
    for index, blocks in enumerate(columns):
        if len(blocks) > 1:
            owners[index] = np.zeros(count, int)
            for number, block in enumerate(blocks):
                owners[index][block.rows] = number
            keys = np.unique(keys * len(blocks) + owners[index][good], return_inverse=True)[1]
    for rows in (good[group] for group in positions_by_key(keys)):
        chosen = (b[owners[i][rows[0]] if i in owners else 0] for i, b in enumerate(columns))
        yield rows, [_values_of(block, rows) for block in chosen]


def _values_of(block: Block, rows: np.ndarray) -> np.ndarray:
    has_all = len(rows) == len(block.rows)
    return block.values if has_all else block.values[np.searchsorted(block.rows, rows)]
