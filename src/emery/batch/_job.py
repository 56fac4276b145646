"""Run a model on a whole data set, part by part."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emery.api.model import Model, supplier_of
from emery.base import tuning
from emery.base.dtypes import FLOATS
from emery.base.errors import Error, VariableNotFoundError, list_names
from emery.base.types import TensorType
from emery.batch._cells import CellOptions
from emery.batch._columns import with_results
from emery.batch._datasets import PATH_COLUMN, Dataset, SpanRows
from emery.batch._dialect import Dialect
from emery.batch._feeder import Chunk, Columns, Feeder
from emery.batch._parts import Part
from emery.batch._ranking import Ranking
from emery.batch._read_ahead import read_ahead
from emery.batch._rows import Outcome, RowRunner, fills_whole_inputs
from emery.batch._text_cells import to_json
from emery.executable.digests import Hasher, build_digest

_CHUNKS_AHEAD = 3
_MAX_SAMPLED_SPANS = 32  # Of rows that all fail, while looking for one that shows its shape.


@dataclass(frozen=True)
class JobOptions:
    """What decides a job's results, besides the model and the data.

    Attributes:
        top: how many classes to give in place of the scores, if any.
    """

    columns: Columns
    cells: CellOptions
    dialect: Dialect
    labels: list[str] | None = None
    top: int | None = None


class Job:
    """A model, a data set and options, which are checked against each other at once.

    Attributes:
        matched: the columns that feed each input.
        is_whole: whether each row fills the inputs' first axis. Unless given, the first rows say.
        part_rows: the rows in a part. No option changes it, so that any run can use earlier parts.
        read: reads the span of a part.
        schema: that of the results.
    """

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        options: JobOptions,
        batch_size: int | None,
        is_whole: bool | None = None,
    ) -> None:
        self.model, self.dataset = model, dataset
        self.options, self.batch_size = options, batch_size
        columns = _file_column(model, options.columns) if dataset.paths_of else options.columns
        self._feeder = Feeder(model, columns, replace(options.cells, paths_of=dataset.paths_of))
        try:
            self.matched = self._feeder.match(dataset.names)
        except VariableNotFoundError as error:
            example = f"{model.inputs[0].name}=feature_*"
            advice = "" if options.columns else f", as in --column {example!r}"
            raise VariableNotFoundError(f"{error}{advice}\n{dataset.explain()}".strip()) from None
        self._used = dict.fromkeys(itertools.chain(*self.matched.values()))
        self._spellings = {name.lower(): name for name in self._used}
        self.is_whole = self._first_rows_are_whole() if is_whole is None else is_whole
        self.runner = RowRunner(model, batch_size, self.is_whole)
        types = self.runner.row_types
        self._ranking = Ranking(types, options.labels, options.top) if options.top else None
        self._row_types = self._ranking.row_types if self._ranking else types
        self.part_rows = self._choose_part_rows()
        self.read = dataset.reader(self.part_rows, self._float_columns())
        no_rows = pa.Table.from_batches([], dataset.schema)
        self.schema = self._assemble(no_rows, Outcome([], {})).schema

    @property
    def singles(self) -> set[str]:
        """The columns of results whose lists always hold one element."""
        results = self.schema.names[-1 - len(self._row_types) : -1]
        types = zip(results, self._row_types.values(), strict=True)
        return {name for name, t in types if isinstance(t, TensorType) and set(t.shape) == {1}}

    @property
    def part_count(self) -> int:
        return sum(len(range(0, length, self.part_rows)) for length in self.dataset.lengths)

    @property
    def notes(self) -> list[str]:
        """What the user should know about how the data is read and run."""
        dataset, notes = self.dataset, list(self.dataset.notes)
        for name, columns in self.matched.items():
            if len(columns) > 1:
                notes.append(
                    f"Input {name!r} is fed {len(columns)} columns: {list_names(columns)}."
                )
        if not self.options.cells.rate and len(rates := dataset.sample_rates()) > 1:
            notes.append(f"The recordings differ in their sample rates, {rates}; give --rate.")
        if (obstacle := self.runner.obstacle) and self.batch_size != 1:
            notes.append(f"Each row ran alone, since {obstacle} may make rows depend on others.")
        return notes

    def digests(self) -> dict[str, str]:
        """Return digests of all that the results depend on, by what a change in each is called."""
        return {
            "another version of Emery": build_digest(),
            "another model, or other options for it": supplier_of(self.model).digest(),
            "another input": self.dataset.digest(),
            "other options": Hasher(ascii(self.options).encode()).hexdigest(),
        }

    def chunks(self, table: pa.Table) -> Iterator[Chunk]:
        """Convert one of the data set's tables to feeds."""
        columns = dict(zip(table.column_names, table.columns, strict=True))
        for name, column in list(columns.items()):  # Files may spell a name in different cases.
            if (spelling := self._spellings.get(name.lower())) and name not in self._used:
                columns.setdefault(spelling, column)
        if absent := [name for name in self._used if name not in columns]:
            error = VariableNotFoundError(f"its file has no column {list_names(absent)}")
            return iter([Chunk([], dict.fromkeys(range(len(table)), error))])
        return self._feeder.chunks(columns, self.matched, len(table))

    def run(self, first: int, end: int) -> Generator[bytes, None, None]:
        """Yield the parts of these numbers. Other threads read and convert rows meanwhile."""
        spans = itertools.islice(self.dataset.spans(self.part_rows, first), end - first)
        with (
            closing(read_ahead(map(self.read, spans), 1)) as tables,
            closing(read_ahead(self._chunks_and_tables(tables), _CHUNKS_AHEAD)) as items,
        ):
            outcome, incomplete_rows = Outcome([], {}), 0
            for item in items:
                if isinstance(item, Chunk):
                    self.runner.run(item, outcome)
                    incomplete_rows += _rows_with_nan(item)
                else:
                    results = self._assemble(item.table, outcome)
                    yield Part(results, item.empty_rows, incomplete_rows).to_bytes()
                    outcome, incomplete_rows = Outcome([], {}), 0

    def _chunks_and_tables(self, tables: Iterator[SpanRows]) -> Iterator[Chunk | SpanRows]:
        """Yield the chunks of each table, and then the table."""
        for rows in tables:
            yield from self.chunks(rows.table)
            yield rows

    def _assemble(self, table: pa.Table, outcome: Outcome) -> pa.Table:
        outcome = self._ranking.apply(outcome) if self._ranking else outcome
        present = set(table.column_names)
        kept = {
            item.name: _as_type(table[item.name], item)
            if item.name in present
            else pa.nulls(len(table), item.type)
            for item in self.dataset.schema
            if item.name not in self._used
        }
        return pa.table(with_results(kept, outcome, self._row_types, len(table), is_arrow=True))

    def _first_rows_are_whole(self) -> bool:
        read = self.dataset.reader(tuning.MIN_BATCH_ROWS)
        for span in itertools.islice(self.dataset.spans(tuning.MIN_BATCH_ROWS), _MAX_SAMPLED_SPANS):
            for chunk in self.chunks(read(span).table):
                if chunk.groups:
                    return fills_whole_inputs(self.model, chunk)
        return False

    def _float_columns(self) -> set[str]:
        """The columns that feed only inputs of floats, unless their numbers have decimal commas."""
        others = (self.matched.get(x.name, ()) for x in self.model.inputs if x.dtype not in FLOATS)
        return set() if self.options.cells.decimal_comma else set(self._used).difference(*others)

    def _choose_part_rows(self) -> int:
        if self.dataset.paths_of:
            return tuning.MIN_BATCH_ROWS
        columns = len(self.dataset.names)
        source_bytes = min(columns * tuning.PART_COLUMN_BYTES, tuning.PART_SOURCE_BYTES)
        rows = min(
            tuning.PART_TENSOR_BYTES // supplier_of(self.model).row_analysis.row_bytes,
            max(
                sum(self.dataset.lengths) // tuning.MIN_PARTS, columns * tuning.PART_ROWS_PER_COLUMN
            ),
            source_bytes // self.dataset.row_bytes,
            tuning.MAX_PART_ROWS if self.runner.is_batched else tuning.MAX_UNBATCHED_PART_ROWS,
        )
        return max(rows, tuning.MIN_BATCH_ROWS)


def _file_column(model: Model, given: Columns) -> Columns:
    inputs = [item.name for item in model.inputs if item.kind != "optional"]
    if len(inputs) != 1:
        raise Error(
            f"images and recordings feed one input, but the model takes {list_names(inputs)}"
        )
    return dict.fromkeys([*given, *inputs], PATH_COLUMN)


def _as_type(column: pa.ChunkedArray, wanted: pa.Field) -> pa.ChunkedArray:
    if wanted.type == pa.string() and pa.types.is_nested(column.type):
        column = pc.if_else(column.is_valid(), to_json(column.combine_chunks()), None)
    try:
        return column.cast(wanted.type)
    except pa.ArrowException as error:
        raise Error(f"the files do not agree on the type of {wanted.name!r}: {error}") from None


def _rows_with_nan(chunk: Chunk) -> int:
    count = 0
    for rows, feeds in chunk.groups:
        masks = [np.isnan(x) for x in feeds.values() if x.dtype.kind == "f"]
        by_row = [mask.reshape(len(rows), -1).any(1) for mask in masks if mask.any()]
        count += int(np.any(by_row, 0).sum())
    return count
