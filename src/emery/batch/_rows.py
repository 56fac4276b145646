"""Run rows as batches where the model allows it, and split the results back into rows."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from emery.api.model import Model, driver_of
from emery.base import dim
from emery.base.errors import DimensionMismatchError, Error, ModelError
from emery.base.types import MapOf, SequenceOf, TensorType, Type

Row = dict[str, Any]


class RowRunner:
    """Runs a model on rows, batching those of equal shapes.

    `has_rows` says whether the model has a batch axis: a first axis that all inputs and outputs
    share, and whose symbol occurs on no other axis. `row_types` are the types of one row's results.
    """

    def __init__(self, model: Model, batch_size: int) -> None:
        self._model = model
        signature = driver_of(model).default.signature
        inputs, outputs = signature.input_types, signature.output_types
        types = [*inputs.values(), *(t for t in outputs.values() if not _is_map_sequence(t))]
        first_sizes = {t.shape[0] if t.shape else None for t in types}
        leading_size = next((t.shape[0] for t in inputs.values() if len(t.shape) > 1), 1)
        first = first_sizes.pop() if len(first_sizes) == 1 else None
        inner_symbols = dim.symbols_of(size for t in types for size in t.shape[1:])
        is_dynamic = (
            first is not None and dim.symbol_name(first) and str(first) not in inner_symbols
        )
        # Released pickles hold these attributes' names.
        self._fixed = first if isinstance(first, int) else 0  # The batch size, if it is static.
        self.has_rows = bool(is_dynamic or self._fixed)
        self._most = self._fixed or (batch_size if self.has_rows else 1)  # Rows per call.
        # The outputs that are split into rows along their first axis.
        self._parted = {
            name
            for name, t in outputs.items()
            if self.has_rows or _is_map_sequence(t) or (t.shape and t.shape[0] in (1, leading_size))
        }
        self.row_types = {n: _row_type(n, t, n in self._parted) for n, t in outputs.items()}

    def run(self, rows: Mapping[int, Row]) -> Iterator[tuple[int, Row | Error]]:
        """Yield each row's number with its results or its error, in no particular order."""
        by_shapes: dict[tuple, list[int]] = {}
        for number, row in rows.items():
            by_shapes.setdefault(tuple(array.shape for array in row.values()), []).append(number)
        if rows:
            driver_of(self._model).default.compile()  # So that a failure is not blamed on a row.
        for numbers in by_shapes.values():
            for start in range(0, len(numbers), self._most):
                group = numbers[start : start + self._most]
                yield from zip(
                    group, self._run_isolating_errors([rows[n] for n in group]), strict=True
                )

    def _run_isolating_errors(self, rows: list[Row]) -> list[Row | Error]:
        """Run a batch. If it fails, bisect it until each bad row is isolated."""
        try:
            return [*self._run_batch(rows)]
        except Error as error:
            if len(rows) == 1:
                return [error.with_traceback(None)]
        half = len(rows) // 2
        return self._run_isolating_errors(rows[:half]) + self._run_isolating_errors(rows[half:])

    def _run_batch(self, rows: list[Row]) -> list[Row]:
        """Run a batch, padded with its last row to any static batch size, and split the results."""
        padded = rows + rows[-1:] * (self._fixed - len(rows))
        feeds = (
            rows[0]
            if len(padded) == 1
            else {n: np.concatenate([r[n] for r in padded]) for n in padded[0]}
        )
        results = self._model.run(feeds)
        for name in self._parted:
            if len(results[name]) != len(padded):
                raise DimensionMismatchError(
                    f"output {name!r} has {len(results[name])} rows, for {len(padded)} of input"
                )
        return [
            {name: x[row] if name in self._parted else x for name, x in results.items()}
            for row in range(len(rows))
        ]


def _is_map_sequence(type_: Type) -> bool:
    """Check for a sequence of maps, one per row, as scikit-learn's classifiers return."""
    return isinstance(type_, SequenceOf) and isinstance(type_.item, MapOf)


def _row_type(name: str, type_: Type, is_split: bool) -> TensorType | MapOf:
    """Return the type of one row of an output. Raise if no column can hold it."""
    if isinstance(type_, SequenceOf) and isinstance(type_.item, MapOf):
        return type_.item
    if not isinstance(type_, TensorType) or type_.dtype.kind == "c":
        raise ModelError(f"output {name!r} is {type_}, which no column holds; choose other outputs")
    return TensorType(type_.dtype, type_.shape[1:] if is_split else type_.shape)
