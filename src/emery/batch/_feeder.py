"""Turn the columns of a table into feeds for a model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from emery.api.model import Model, driver_of, supplier_of
from emery.base import tuning
from emery.base.errors import VariableNotFoundError, list_names, unknown_name_error
from emery.batch._blocks import holds_files
from emery.batch._cells import CellOptions, Failures, InputCells, align
from emery.batch._names import select_columns

Columns = Mapping[str, str | Sequence[str]]  # The names or patterns for some inputs.
_FIRST_FILES = 4  # Until some files are decoded, their size is unknown.


class Group(NamedTuple):
    """Rows whose feeds have the same shapes. Each array has a feed for each row on its axis 0."""

    rows: np.ndarray
    feeds: dict[str, np.ndarray]


class Chunk(NamedTuple):
    """Consecutive rows, each of which is in one of the groups or has failed."""

    groups: list[Group]
    failures: Failures
    has_files: bool = False


class Feeder:
    """Feeds a model's inputs from the columns of their names, or from those in `columns`."""

    def __init__(self, model: Model, columns: Columns, options: CellOptions) -> None:
        threads = supplier_of(model).options.threads
        self._inputs = {
            item.name: InputCells(item, options, threads)
            for item in model.inputs
            if item.kind != "optional"
        }
        self._given: dict[str, list[str]] = {}
        for alias, items in columns.items():
            if (name := driver_of(model).interface.aliases.get(alias, alias)) not in self._inputs:
                raise unknown_name_error("input", alias, self._inputs)
            self._given[name] = [items] if isinstance(items, str) else list(map(str, items))

    def match(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Return the columns that feed each input, of a table whose columns have these names."""
        known = {name.strip().lower() for name in names}
        unnamed = (name for name in self._inputs if name not in self._given)
        if missing := [name for name in unnamed if name.strip().lower() not in known]:
            raise VariableNotFoundError(
                f"the data has no column {list_names(missing)}, but {list_names(names)}; "
                "say which columns feed which input"
            )
        return {name: select_columns(self._given.get(name, [name]), names) for name in self._inputs}

    def chunks(
        self, table: Mapping[str, Any], matched: Mapping[str, list[str]], count: int
    ) -> Iterator[Chunk]:
        """Convert a table's `count` rows: all at once, or a few at a time if they hold files."""
        has_files = any(holds_files(table[name]) for names in matched.values() for name in names)
        start, step = 0, _FIRST_FILES if has_files else count
        while start < count:
            chunk = self._convert(table, matched, start, end := min(start + step, count))
            size = sum(x.nbytes for group in chunk.groups for x in group.feeds.values())
            step = (end - start) * tuning.DECODED_BYTES // max(size, 1)
            start, step = end, min(max(step, 1), tuning.MIN_BATCH_ROWS)
            yield chunk._replace(has_files=has_files)

    def _convert(
        self, table: Mapping[str, Any], matched: Mapping[str, list[str]], start: int, end: int
    ) -> Chunk:
        failures: Failures = {}
        blocks = [
            list(cells.convert([(n, table[n][start:end]) for n in matched[name]], failures))
            for name, cells in self._inputs.items()
        ]
        groups = [
            Group(rows + start, dict(zip(self._inputs, arrays, strict=True)))
            for rows, arrays in align(blocks, end - start, failures)
        ]
        return Chunk(groups, {row + start: error for row, error in failures.items()})
