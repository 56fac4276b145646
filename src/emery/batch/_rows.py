"""Run rows together where the model allows, and part their results."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from emery.api.model import Model, driver_of
from emery.base import dim
from emery.base.errors import DimensionMismatchError, Error, ModelError
from emery.ir.types import MapOf, SequenceOf, TensorType, Type

Row = dict[str, Any]


class RowRunner:
    """A model `has_rows` if its inputs and outputs all share a first axis, and only that one.

    `row_types` are those of one row's results.
    """

    def __init__(self, model: Model, batch_size: int) -> None:
        self._model = model
        inputs, outputs = (
            driver_of(model).default.input_types,
            driver_of(model).default.output_types,
        )
        types = [*inputs.values(), *(t for t in outputs.values() if not _is_maps(t))]
        firsts = {t.shape[0] if t.shape else None for t in types}
        lead = next((t.shape[0] for t in inputs.values() if len(t.shape) > 1), 1)
        first = firsts.pop() if len(firsts) == 1 else None
        others = dim.symbols_of(size for t in types for size in t.shape[1:])
        is_free = first is not None and dim.symbol_name(first) and str(first) not in others
        self._fixed = first if isinstance(first, int) else 0
        self.has_rows = bool(is_free or self._fixed)
        self._most = self._fixed or (batch_size if self.has_rows else 1)
        self._parted = {
            name
            for name, t in outputs.items()
            if self.has_rows or _is_maps(t) or (t.shape and t.shape[0] in (1, lead))
        }
        self.row_types = {n: _row_type(n, t, n in self._parted) for n, t in outputs.items()}

    def run(self, rows: Mapping[int, Row]) -> Iterator[tuple[int, Row | Error]]:
        alike: dict[tuple, list[int]] = {}
        for number, row in rows.items():
            alike.setdefault(tuple(array.shape for array in row.values()), []).append(number)
        if rows:
            _ = self._model.steps  # A failure to compile is no row's fault.
        for numbers in alike.values():
            for start in range(0, len(numbers), self._most):
                group = numbers[start : start + self._most]
                yield from zip(group, self._outcomes([rows[n] for n in group]), strict=True)

    def _outcomes(self, rows: list[Row]) -> list[Row | Error]:
        """A group that fails is halved until each bad row stands alone."""
        try:
            return [*self._results(rows)]
        except Error as error:
            if len(rows) == 1:
                return [error.with_traceback(None)]
        half = len(rows) // 2
        return self._outcomes(rows[:half]) + self._outcomes(rows[half:])

    def _results(self, rows: list[Row]) -> list[Row]:
        fed = rows + rows[-1:] * (self._fixed - len(rows))
        feeds = (
            rows[0] if len(fed) == 1 else {n: np.concatenate([r[n] for r in fed]) for n in fed[0]}
        )
        results = self._model.run(feeds)
        for name in self._parted:
            if len(results[name]) != len(fed):
                raise DimensionMismatchError(
                    f"output {name!r} has {len(results[name])} rows, for {len(fed)} of input"
                )
        return [
            {name: x[at] if name in self._parted else x for name, x in results.items()}
            for at in range(len(rows))
        ]


def _is_maps(type_: Type) -> bool:
    """As scikit-learn's classifiers give: one for each row."""
    return isinstance(type_, SequenceOf) and isinstance(type_.item, MapOf)


def _row_type(name: str, type_: Type, is_parted: bool) -> TensorType | MapOf:
    if isinstance(type_, SequenceOf) and isinstance(type_.item, MapOf):
        return type_.item
    if not isinstance(type_, TensorType) or type_.dtype.kind == "c":
        raise ModelError(f"output {name!r} is {type_}, which no column holds; choose other outputs")
    return TensorType(type_.dtype, type_.shape[is_parted:])
