"""CSV, TSV and JSON Lines files, as DuckDB reads them."""

import contextlib
import functools
import gzip
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from emery.base import host
from emery.base.errors import Error
from emery.batch._dialect import Dialect
from emery.batch._names import unused_name
from emery.batch._numbers import NUMBER
from emery.batch._table_files import TableFile

_MAX_LINE_BYTES = 2**22
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,  # It would download them.
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,  # It would fill memory with what is read once.
    "temp_directory": "",
}
_NOT_UTF8 = "it is not UTF-8; give its --encoding, such as cp1252 or utf-16 for Excel's files"
_JSON: dict[str, Any] = {"format": "auto"}  # An array of objects is read too.
_JSON_DETECTION: dict[str, Any] = {
    "records": "true",
    "sample_size": -1,
    "dateformat": "none",  # No text has this format, so dates stay as they are written.
    "timestampformat": "none",
    "map_inference_threshold": -1,  # However many keys there are, and however rare.
    "field_appearance_threshold": 0,
}
_JSON_TYPES = ("boolean", "bigint", "ubigint", "double")  # Any other scalar is read as text.

_Query = Callable[..., duckdb.DuckDBPyRelation]


@functools.cache
def _database() -> duckdb.DuckDBPyConnection:
    """An empty one, which all the files share since it takes longer to make than most to read."""
    return duckdb.connect(config=_SETTINGS)


class _TextFile(TableFile):
    _FORMAT: str

    def __init__(self, path: Path, dialect: Dialect) -> None:
        self.path, self._dialect, self.size = path, dialect, path.stat().st_size

    @contextlib.contextmanager
    def _open(self) -> Iterator[_Query]:
        """Yield a function that calls one of DuckDB's readers on the file, given its arguments."""
        is_gzip, encoding = self.path.suffix.lower() == ".gz", self._dialect.encoding
        try:
            with contextlib.ExitStack() as stack:
                file: IO[Any]
                if encoding:  # DuckDB would need an extension for most.
                    file = stack.enter_context(
                        tempfile.TemporaryFile("w+", encoding="utf-8", newline="")
                    )
                    opener: Any = gzip.open if is_gzip else open
                    with opener(self.path, "rt", encoding=encoding) as text:
                        shutil.copyfileobj(text, file)
                    file.seek(0)
                else:
                    file = stack.enter_context(self.path.open("rb"))
                connection = stack.enter_context(_database().cursor())
                connection.execute("set enable_progress_bar = false")
                compression = "gzip" if is_gzip and not encoding else "uncompressed"
                path = host.path_of(file)  # DuckDB would take the file's own name for a pattern.

                def query(reader: str, **arguments: Any) -> duckdb.DuckDBPyRelation:
                    arguments["compression"] = compression
                    named = ", ".join(f"{name} = {_literal(x)}" for name, x in arguments.items())
                    return connection.sql(f"from {reader}({_literal(path)}, {named})")

                yield query
        except UnicodeError as error:
            cause = f"it is not {encoding}: {error}" if encoding else _NOT_UTF8
            raise self._error(cause) from None
        except (OSError, EOFError, zlib.error, duckdb.Error, pa.ArrowException) as error:
            raise self._error(_summarize(error)) from None

    def _error(self, cause: str) -> Error:
        return Error(f"cannot read {str(self.path)!r} as {self._FORMAT}: {cause}")


def _summarize(error: object) -> str:
    """Keep the cause in one of DuckDB's messages, without its advice on options that users lack."""
    text = re.sub(r'^[A-Za-z ]+ Error: | in file "[^"]*",?', "", str(error))
    if re.search(r"(^|\n)Invalid unicode|UTF-(8|16|32) encoding|invalid utf-8", text, re.I):
        return _NOT_UTF8
    if "when sniffing" in text:
        return (
            "its lines differ in their number of fields, a quote is not closed, or it mixes line "
            "endings, which --encoding utf-8 converts"
        )
    if "expected records" in text:
        return "each line must be one JSON object, whose keys are the columns"
    text = re.split(r"\n(?:\n|Possible|Try | If this)", text)[0]
    return "; ".join(line.strip()[:200] for line in text.splitlines())


def _literal(value: Any) -> str:
    """Spell a value in SQL. A query with bound parameters would not stream its rows."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


class CsvFile(_TextFile):
    """Delimited text. All its columns are read as text, so that an identifier keeps its form."""

    _FORMAT = "CSV"

    def __init__(self, path: Path, dialect: Dialect) -> None:
        super().__init__(path, dialect)
        given = {"delim": dialect.delimiter, "skip": dialect.skip_lines}
        self._arguments = {name: value for name, value in given.items() if value is not None} | {
            "header": False,  # DuckDB would rename columns that differ only in case.
            "all_varchar": True,
            "quote": dialect.quote,
            "escape": dialect.quote,
            "comment": "",  # An identifier may begin with `#`.
            "allow_quoted_nulls": False,
            "max_line_size": _MAX_LINE_BYTES,
            "buffer_size": _MAX_LINE_BYTES,  # By default it is many times that, for each thread.
        }
        try:
            header = self._scan()
        except Error as error:
            raise (self._error(cause) if (cause := self._first_bad_line()) else error) from None
        self._is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        self.names = [name.strip() for name in header if name.strip()]
        unique: dict[str, None] = {}
        for number, name in enumerate(header, 1):
            unique[unused_name(name.strip() or f"column{number}", unique)] = None
        self.schema = pa.schema((name, pa.string()) for name in unique)
        self.notes = tuple(self._guesses())

    def _scan(self) -> list[str]:
        """Find the dialect and count the rows. Return the header."""
        with self._open() as query:
            sniffed = query("sniff_csv", **self._arguments).project("Delimiter, SkipRows")
            ((self._delimiter, self._skipped),) = sniffed.fetchall()
            rows = query("read_csv", **self._arguments)
            ((count,),) = rows.count("*").fetchall()
            first = rows.limit(1).fetchall()[0] if count else ()
        self.length = max(count - self._dialect.has_header, 0)
        if self._dialect.has_header:
            return [name or "" for name in first]
        return [f"column{number}" for number in range(1, len(first) + 1)]

    def _guesses(self) -> Iterator[str]:
        file = repr(self.path.name)
        if self._skipped and self._dialect.skip_lines is None:
            yield f"Left out what is above the header of {file}, on line {self._skipped + 1}."
        if 2 * sum(bool(re.fullmatch(NUMBER, name)) for name in self.names) > len(self.names):
            yield f"The header of {file} holds numbers; if it is a row, give --no-header."
        if self._is_spaced:
            yield f"Dropped the space after each delimiter in {file}, since its header has them."

    def read(self, start: int, batch_size: int) -> Iterator[pa.RecordBatch]:
        with self._open() as query:
            batches = query("read_csv", **self._arguments).to_arrow_reader(batch_size)
            for number, batch in enumerate(batches):
                columns = batch[0 if number else int(self._dialect.has_header) :].columns
                if len(columns) > 1:  # In a single column, a null is a blank line.
                    columns = [x.fill_null("") if x.null_count else x for x in columns]
                if self._is_spaced:
                    columns = [pc.ascii_ltrim(x, " ") for x in columns]
                yield pa.record_batch(columns, schema=self.schema)

    def empty_rows(self, table: pa.Table) -> pa.ChunkedArray | None:
        if table.num_columns == 1:
            return table.column(0).is_null()
        is_empty = pa.scalar(True)
        for column in table.columns:
            if not pc.any(is_empty := pc.and_(is_empty, pc.equal(column, ""))).as_py():
                return None
        return is_empty

    def explain(self) -> str:
        if not self.schema:
            return super().explain()
        advice = "If a title is above the header, give --skip-lines"
        if len(self.schema) == 1 and (cause := self._first_bad_line()):
            return f"The file was read as one column, since {cause}. {advice}."
        return (
            f"The file was read with the delimiter {self._delimiter!r} and its header on line "
            f"{self._skipped + 1}. {advice}; for semicolons and decimal commas, give --delimiter "
            "and --decimal-comma."
        )

    def _first_bad_line(self) -> str | None:
        """Name a line that does not fit the first, if the sniffer gives up or sees one column."""
        with contextlib.suppress(Error), self._open() as query:
            rows = query("read_csv", **self._arguments, store_rejects=True, rejects_limit=1)
            rows.aggregate("count(columns(*))").fetchall()
            rejects = rows.query("_", "select line, error_message from reject_errors order by 1")
            if found := rejects is not None and rejects.fetchall():
                cause = _summarize(found[0][1])
                return cause if cause == _NOT_UTF8 else f"line {found[0][0]} is malformed ({cause})"
        return None


class JsonLinesFile(_TextFile):
    """JSON objects, whose keys are the columns. Their types are found from all the rows."""

    _FORMAT = "JSON Lines"

    def __init__(self, path: Path, dialect: Dialect) -> None:
        super().__init__(path, dialect)
        self.schema = pa.schema([])
        with self._open() as query:
            ((self.length,),) = query("read_json_objects", **_JSON).count("*").fetchall()
            if self.length:
                found = query("read_json", **_JSON, **_JSON_DETECTION)
                types = map(str, map(_as_written, found.types))
                self._types = dict(zip(found.columns, types, strict=True))
                self.schema = self._rows(query).limit(0).to_arrow_reader().schema
        self.names = self.schema.names

    def read(self, start: int, batch_size: int) -> Iterator[pa.RecordBatch]:
        with self._open() as query:
            yield from self._rows(query).to_arrow_reader(batch_size)

    def _rows(self, query: _Query) -> duckdb.DuckDBPyRelation:
        return query("read_json", **_JSON, records="true", columns=self._types)


def _as_written(type_: Any) -> Any:
    """Replace the types that DuckDB guesses from text, such as UUID, and mixed ones, with text."""
    if type_.id == "list":
        return duckdb.list_type(_as_written(type_.child))
    if type_.id == "struct":
        return duckdb.struct_type({name: _as_written(child) for name, child in type_.children})
    return type_ if type_.id in _JSON_TYPES else duckdb.string_type()
