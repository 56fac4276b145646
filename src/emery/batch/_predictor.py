"""A model as a function of batches, such as Ray Data's `map_batches` takes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from emery.api.load import open_model
from emery.api.model import Model
from emery.base.errors import BackendError, Error, list_names
from emery.batch._cells import CellOptions
from emery.batch._columns import with_results
from emery.batch._feeder import Feeder
from emery.batch._rows import Outcome, RowRunner, fills_whole_inputs
from emery.tools.data.images import ImageOptions


class Predictor:
    """A callable that runs a model on each row of a pyarrow Table, dict of arrays or DataFrame.

    It returns a Table for a Table, otherwise a dict: the columns that fed no input, one for each
    output, and last `error`, which says why a row failed. A new column whose name is taken gets
    an underscore before it.

    Args:
        model: a `Model`, or a source that `emery.load` takes with `options`.
        columns: the column that feeds each input, or several to concatenate, by names or patterns.
            By default it is the column with the input's name.
        image: the preprocessing for cells that hold an image file's bytes.
        batch_size: the maximum number of rows to run at once. By default it is 32, and more if
            each row has few values.
        rate: the sample rate to resample to, for cells that hold a sound file's bytes.
    """

    def __init__(
        self,
        model: Any,
        *,
        columns: Mapping[str, str | Sequence[str]] | None = None,
        image: ImageOptions | None = None,
        batch_size: int | None = None,
        rate: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(model, Model) and options:
            raise BackendError(f"{list_names(options)} cannot change a model that is loaded")
        for name, number in (("batch_size", batch_size), ("rate", rate)):
            if number is not None and (not isinstance(number, int) or number < 1):
                raise BackendError(f"{name} must be a whole number from 1 up, not {number!r}")
        model = model if isinstance(model, Model) else open_model(model, **options)
        columns, image = dict(columns or {}), image or ImageOptions()
        self._arguments: dict[str, Any] = {"model": model, "columns": columns, "image": image}
        self._arguments |= {"batch_size": batch_size, "rate": rate}
        self._feeder = Feeder(model, columns, CellOptions(image, rate))
        self._runners = {flag: RowRunner(model, batch_size, flag) for flag in (False, True)}

    def __call__(self, batch: Any) -> Any:
        if is_arrow := isinstance(batch, pa.Table | pa.RecordBatch):
            given = dict(zip(batch.column_names, batch.columns, strict=True))
        else:
            given = {n: c.to_numpy() if hasattr(c, "to_numpy") else c for n, c in batch.items()}
        matched = self._feeder.match(list(map(str, batch.column_names if is_arrow else given)))
        if len(lengths := {len(column) for column in given.values()}) > 1:
            raise Error(f"the columns differ in length: {sorted(lengths)}")
        count = max(lengths, default=0)
        by_text = {str(name): column for name, column in given.items()}  # pandas allows numbers.
        chunks, seen = self._feeder.chunks(by_text, matched, count), []
        for chunk in chunks:  # The first rows that convert show what the first axis is.
            seen.append(chunk)
            if chunk.groups:
                break
        runner = self._runners[
            bool(seen) and fills_whole_inputs(self._arguments["model"], seen[-1])
        ]
        outcome = Outcome([], {})
        for chunk in itertools.chain(seen, chunks):
            runner.run(chunk, outcome)
        used = set(itertools.chain(*matched.values()))
        kept = {name: column for name, column in given.items() if str(name) not in used}
        columns = with_results(kept, outcome, runner.row_types, count, is_arrow)
        return pa.table(columns) if is_arrow else columns

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the arguments, and any attributes that a subclass has added."""
        return {name: x for name, x in vars(self).items() if name not in ("_feeder", "_runners")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_arguments" not in state:  # The first releases pickled a RowRunner and InputCells.
            images = [vars(cells)["_image"] for cells in state.pop("_inputs").values()]
            state["_arguments"] = {
                "model": vars(state.pop("_runner"))["_model"],
                "columns": state.pop("_columns"),
                "image": next(iter(images), None),
                "batch_size": state.pop("_batch_size"),
            }
        vars(self).update(state)
        Predictor.__init__(self, **state["_arguments"])
