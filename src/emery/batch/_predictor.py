"""A model as a function of batches, such as Ray Data's `map_batches` takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from emery.api.load import open_model
from emery.api.model import Model, driver_of
from emery.base.errors import (
    BackendError,
    Error,
    VariableNotFoundError,
    list_names,
    unknown_name_error,
)
from emery.batch._cells import InputCells, cells_of
from emery.batch._columns import arrow_column, numpy_column
from emery.batch._rows import Row, RowRunner
from emery.tools.data.images import ImageOptions


def unused_name(name: str, taken: Collection[str]) -> str:
    """Prefix underscores to a name until it is not taken."""
    while name in taken:
        name = f"_{name}"
    return name


class Predictor:
    """A callable that runs a model on each row of a pyarrow Table, dict of arrays or DataFrame.

    It returns a Table for a Table, otherwise a dict: the columns that fed no input, one for each
    output, and last `error`, which says why a row failed. A new column whose name is taken gets
    an underscore before it.

    Args:
        model: a `Model`, or a source that `emery.load` takes with `options`.
        columns: the column that feeds each input, or several to concatenate. By default it is the
            column with the input's name.
        image: the preprocessing for cells that hold an image file's bytes.
        batch_size: the maximum number of rows to run at once.
    """

    def __init__(
        self,
        model: Any,
        *,
        columns: Mapping[str, str | Sequence[str]] | None = None,
        image: ImageOptions | None = None,
        batch_size: int = 32,
        **options: Any,
    ) -> None:
        if isinstance(model, Model) and options:
            raise BackendError(f"{list_names(options)} cannot change a model that is loaded")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise BackendError(f"batch_size must be a whole number from 1 up, not {batch_size!r}")
        model = model if isinstance(model, Model) else open_model(model, **options)
        self._runner, self._batch_size = RowRunner(model, batch_size), batch_size
        self._inputs = {
            item.name: InputCells(item, self._runner.has_rows, image or ImageOptions())
            for item in model.inputs
            if item.kind != "optional"
        }
        self._columns = {name: [name] for name in self._inputs}
        for name, given in (columns or {}).items():
            if (
                input_name := driver_of(model).interface.aliases.get(name, name)
            ) not in self._inputs:
                raise unknown_name_error("input", name, self._inputs)
            self._columns[input_name] = [given] if isinstance(given, str) else list(given)

    def __call__(self, batch: Any) -> Any:
        if is_arrow := isinstance(batch, pa.Table | pa.RecordBatch):
            given = dict(zip(batch.column_names, batch.columns, strict=True))
        else:
            given = {n: c.to_numpy() if hasattr(c, "to_numpy") else c for n, c in batch.items()}
        used = dict.fromkeys(name for names in self._columns.values() for name in names)
        if missing := [name for name in used if name not in given]:
            raise VariableNotFoundError(
                f"the data has no column {list_names(missing)}, but {list_names(given)}; "
                "say which column feeds which input"
            )
        if len(lengths := {len(column) for column in given.values()}) > 1:
            raise Error(f"the columns differ in length: {sorted(lengths)}")
        row_count = max(lengths, default=0)
        outcomes = self._run_rows({name: cells_of(given[name]) for name in used}, row_count)
        output = {name: column for name, column in given.items() if name not in used}
        build_column = arrow_column if is_arrow else numpy_column
        for name, type_ in self._runner.row_types.items():
            results = [None if isinstance(row, Error) else row[name] for row in outcomes]
            output[unused_name(name, output)] = build_column(results, type_)
        errors = [str(row) if isinstance(row, Error) else None for row in outcomes]
        if is_arrow:
            return pa.table(output | {unused_name("error", output): pa.array(errors, pa.string())})
        return output | {unused_name("error", output): np.array([e or "" for e in errors], object)}

    def _run_rows(self, cells: Mapping[str, Sequence[Any]], count: int) -> list[Row | Error]:
        """Return each row's results, or its error."""
        outcomes: dict[int, Row | Error] = {}
        for start in range(0, count, self._batch_size):
            rows = {}
            for number in range(start, min(start + self._batch_size, count)):
                try:
                    rows[number] = {
                        name: self._feed(name, [cells[column][number] for column in columns])
                        for name, columns in self._columns.items()
                    }
                except Error as error:
                    outcomes[number] = error.with_traceback(None)
            outcomes.update(self._runner.run(rows))
        return [outcomes[number] for number in range(count)]

    def _feed(self, name: str, cells: list[Any]) -> np.ndarray:
        """Convert one row's cells for an input, naming the columns in any error."""
        try:
            return self._inputs[name].array(cells)
        except Error as error:
            raise type(error)(f"column {list_names(self._columns[name])}: {error}") from None
