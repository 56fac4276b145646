"""The rows of tables, or of a folder of images or recordings, which any process can read."""

import contextlib
import hashlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emery.base.errors import Error
from emery.batch._names import unused_name
from emery.batch._table_files import TableFile
from emery.executable.digests import Hasher
from emery.tools.data.media import Kind

PATH_COLUMN = "path"
_SAMPLED_RATES = 256
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Span(NamedTuple):
    """The rows from `start` to `end` of one section of a data set."""

    section: int
    start: int
    end: int


class SpanRows(NamedTuple):
    """The rows of a span, and the number of empty ones that were left out."""

    table: pa.Table
    empty_rows: int = 0


class Dataset(ABC):
    """Rows in sections, which are a table's files. It holds nothing open, so it can be pickled.

    Attributes:
        schema: all the columns. A section may lack some.
        source_columns: the added columns that say where each row comes from.
        names: the columns that can feed an input.
        lengths: the number of rows in each section, with any empty ones.
        row_bytes: roughly the bytes of a row.
        paths_of: the kind of the files, if each row is one.
        notes: what the user should know about how the data was read.
    """

    schema: pa.Schema
    source_columns: list[str]
    names: list[str]
    lengths: list[int]
    row_bytes: int = 1
    paths_of: Kind | None = None
    notes: list[str]

    @abstractmethod
    def reader(self, span_rows: int, floats: Set[str] = frozenset()) -> Callable[[Span], SpanRows]:
        """Make a function that reads spans. It is fastest if they come in ascending order.

        The columns `floats` feed only inputs of floats, so any text in them may be parsed.
        """

    @abstractmethod
    def digest(self) -> str:
        """Return a digest that changes when the data does."""

    def explain(self) -> str:
        """Say what may have gone wrong in the reading, if the columns are not as expected."""
        return ""

    def sample_rates(self) -> list[int]:
        """Return the rates that occur among some of the recordings."""
        return []

    def spans(self, rows: int, first: int = 0) -> Iterator[Span]:
        """Cut each section into spans of so many rows, and yield them from number `first` on."""
        for section, length in enumerate(self.lengths):
            starts = range(0, length, rows)
            yield from (Span(section, s, min(s + rows, length)) for s in starts[first:])
            first = max(first - len(starts), 0)


def _escape_name(name: str) -> str:
    """Escape a file name for Arrow, whose strings must be UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


class Tables(Dataset):
    """The rows of files, given by their names in `folder`. Hive's partition keys are columns."""

    def __init__(self, folder: Path, files: dict[str, TableFile]) -> None:
        self._names, self._files = list(map(_escape_name, files)), list(files.values())
        self.lengths = [file.length for file in self._files]
        self.row_bytes = max(file.size // max(file.length, 1) for file in self._files) or 1
        self.notes = [note for file in self._files for note in file.notes]
        self._keys = _partition_keys(self._names)
        keys = pa.table(self._keys).schema
        schema = _unify([*(file.schema for file in self._files), keys])
        self.names = list(self._files[0].names)
        others = {*keys.names, *(name for file in self._files for name in file.names)}
        self.names += filter((others - {*self.names}).__contains__, schema.names)
        self.source_columns = [unused_name(name, schema.names) for name in ("file", "row")]
        added = zip(self.source_columns, (pa.string(), pa.int64()), strict=True)
        self.schema = pa.schema([*added, *(field.with_nullable(True) for field in schema)])

    def reader(self, span_rows: int, floats: Set[str] = frozenset()) -> Callable[[Span], SpanRows]:
        cursor: _Cursor | None = None

        def read(span: Span) -> SpanRows:
            nonlocal cursor
            file = self._files[span.section]
            if not cursor or not cursor.reaches(file, span.start):
                cursor = _Cursor(file, span.start, span_rows, floats)
            is_empty = file.empty_rows(table := cursor.read(span.start, span.end))
            table = self._with_origin(table, span)
            kept = table if is_empty is None else table.filter(pc.invert(is_empty))
            return SpanRows(kept, len(table) - len(kept))

        return read

    def _with_origin(self, table: pa.Table, span: Span) -> pa.Table:
        origin = pa.repeat(self._names[span.section], len(table)), np.arange(span.start, span.end)
        columns = dict(zip(self.source_columns, origin, strict=True))
        columns |= {name: pa.repeat(x[span.section], len(table)) for name, x in self._keys.items()}
        return pa.table(columns | dict(zip(table.column_names, table.columns, strict=True)))

    def digest(self) -> str:
        hasher = Hasher(repr(self._names).encode())
        for file in self._files:
            try:
                with file.path.open("rb") as contents:
                    hasher.update(hashlib.file_digest(contents, Hasher).digest())
            except OSError as error:
                raise Error(f"cannot read {str(file.path)!r}: {error.strerror}") from None
        return hasher.hexdigest()

    def explain(self) -> str:
        return self._files[0].explain()


def _unify(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Give each column a type that holds it in every file: text, if no other does."""
    by_name: dict[str, list[pa.Schema]] = {}
    for field in itertools.chain(*schemas):
        by_name.setdefault(field.name, []).append(pa.schema([field]))
    fields = []
    for name, variants in by_name.items():
        try:
            fields += pa.unify_schemas(variants, promote_options="permissive")
        except pa.ArrowException:
            fields.append(pa.field(name, pa.string()))
    return pa.schema(fields)


def _partition_keys(names: Sequence[str]) -> dict[str, pa.Array]:
    """Read Hive's folders such as `year=2024` as columns, with a row for each file."""
    pairs = ([part.partition("=") for part in Path(name).parts[:-1]] for name in names)
    found = [{unquote(key): unquote(value) for key, sign, value in p if sign} for p in pairs]
    columns = {}
    for key in dict.fromkeys(itertools.chain(*found)):
        values = [keys.get(key, _HIVE_NULL) for keys in found]
        columns[key] = pa.array([None if x == _HIVE_NULL else x for x in values], pa.string())
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = columns[key].cast(pa.int32())
            if numbers.cast(pa.string()) == columns[key]:  # Leading zeros keep it text.
                columns[key] = numbers
    return columns


class _Cursor:
    """Reads a file forwards, since most formats cannot be entered at any row."""

    def __init__(self, file: TableFile, start: int, batch_size: int, floats: Set[str]) -> None:
        self._file, self._position = file, file.seek(start)
        self._batches = file.read(self._position, batch_size, floats)
        self._pending = pa.Table.from_batches(
            [], file.schema
        )  # The rows from `_position` that are read.

    def reaches(self, file: TableFile, row: int) -> bool:
        """Whether reading on is the quickest way to a row."""
        return file is self._file and file.seek(row) <= self._position <= row

    def read(self, start: int, end: int) -> pa.Table:
        pieces = []
        while self._position < end:
            if not len(self._pending):
                if (batch := next(self._batches, None)) is None:
                    raise Error(f"{str(self._file.path)!r} changed while it was being read")
                self._pending = pa.table(batch)
            taken = self._pending[: end - self._position]
            if self._position + len(taken) > start:
                pieces.append(taken[max(start - self._position, 0) :])
            self._pending, self._position = self._pending[len(taken) :], self._position + len(taken)
        schema = pieces[-1].schema  # Columns that were parsed at first may be text by now.
        return pa.concat_tables(x if x.schema == schema else x.cast(schema) for x in pieces)


class MediaFiles(Dataset):
    """Images or recordings, with a row for each. Only their paths pass between processes."""

    schema = pa.schema([("file", pa.string()), (PATH_COLUMN, pa.binary())])

    def __init__(self, folder: Path, names: list[str], kind: Kind) -> None:
        self._folder, self._names, self.paths_of = folder, names, kind
        self.lengths, self.notes = [len(names)], []
        self.source_columns, self.names = ["file"], [PATH_COLUMN]

    def reader(self, span_rows: int, floats: Set[str] = frozenset()) -> Callable[[Span], SpanRows]:
        return self._read

    def _read(self, span: Span) -> SpanRows:
        names = self._names[span.start : span.end]
        paths = [os.fsencode(self._folder / name) for name in names]
        return SpanRows(pa.table([list(map(_escape_name, names)), paths], schema=self.schema))

    def sample_rates(self) -> list[int]:
        if self.paths_of != "sound":
            return []
        from emery.tools.data.sound import rate_of

        names = self._names[:: max(len(self._names) // _SAMPLED_RATES, 1)]
        return sorted(filter(None, {rate_of(str(self._folder / name)) for name in names}))

    def digest(self) -> str:
        """It covers names, sizes and times, since reading the contents could take hours."""
        hasher = Hasher()
        for name in self._names:
            try:
                status = (self._folder / name).stat()
                hasher.update(repr((name, status.st_size, status.st_mtime_ns)).encode())
            except OSError:  # Its row will say so.
                hasher.update(repr(name).encode())
        return hasher.hexdigest()
