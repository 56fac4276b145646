"""CSV and TSV files. All their columns are read as text, so that an identifier keeps its form."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import IO, Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emery.base.errors import Error, LimitError
from emery.base.host import default_threads
from emery.base.memory import check_memory_fits
from emery.batch._dialect import Dialect
from emery.batch._names import unused_name
from emery.batch._numbers import NUMBER
from emery.batch._text_files import Query, TextFile

_MAX_LINE_BYTES = 2**22
_BLOCK_BYTES = 2**20
_FIRST_MEMORY_LIMIT, _THREADED_MEMORY_LIMIT, _MAX_THREADS = 2**26, 96 * 2**20, 4
_ADVICE = "If a title is above the header, give --skip-lines."


class CsvFile(TextFile):
    _FORMAT = "CSV"

    def __init__(self, path: Path, dialect: Dialect) -> None:
        super().__init__(path, dialect)
        self._arguments: dict[str, Any] = {
            "header": False,  # DuckDB would rename columns that differ only in case.
            "quote": dialect.quote,
            "escape": dialect.escape or dialect.quote,
            "comment": "",  # An identifier may begin with `#`.
            "allow_quoted_nulls": False,
            "max_line_size": _MAX_LINE_BYTES,
            "buffer_size": _MAX_LINE_BYTES,  # By default it is many times that, for each thread.
        }
        try:
            header = self._scan()
        except Error:
            if dialect.encoding:
                raise
            # DuckDB refuses mixed line endings and lines of spaces, which a copy does not have.
            self._encoding = "utf-8"
            header = self._scan()
        self._is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        self.names = [name.strip() for name in header if name.strip()]
        unique: dict[str, None] = {}
        for number, name in enumerate(header, 1):
            unique[unused_name(name.strip() or f"column{number}", unique)] = None
        self.schema = pa.schema((name, pa.string()) for name in unique)
        self.notes = tuple(self._assumptions())

    def _scan(self) -> list[str]:
        """Find the dialect, and check and count the rows. Return the header."""
        self._sniff()
        self._memory_limit: int | None = None  # It is set if the serial reader is needed.
        self._multiline_rows = 0
        with self._open_text() as file:
            lines, self._may_have_underscores = _survey(file)
        if (count := self._count_in_parallel(lines)) is None:
            count = self._count_serially()
        with self._open(self._memory_limit) as query:
            first = self._rows(query).limit(1).fetchall()[0] if count else ()
        self.length = max(count - self._dialect.has_header, 0)
        if self._dialect.has_header:
            return [name or "" for name in first]
        return [f"column{number}" for number in range(1, len(first) + 1)]

    def _sniff(self) -> None:
        """Have DuckDB find the delimiter that the first line has, or below a title the others.

        Left to itself, it would take any lines for a title that have fewer fields than later ones.
        """
        given = {"delim": self._dialect.delimiter, "skip": self._dialect.skip_lines}
        arguments = self._arguments | {name: x for name, x in given.items() if x is not None}

        def sniff(**more: bool) -> tuple[str, int, int]:
            with self._open() as query:
                found = query("sniff_csv", all_varchar=True, **arguments, **more)
                return found.project("Delimiter, SkipRows, len(Columns)").fetchall()[0]

        self._delimiter, self._skipped, self._width = sniff(ignore_errors=True, strict_mode=False)
        if self._width == 1 and self._dialect.has_header and self._dialect.skip_lines is None:
            with contextlib.suppress(Error):
                if (below_title := sniff())[2] > 1:
                    self._delimiter, self._skipped, self._width = below_title

    def _count_in_parallel(self, lines: int) -> int | None:
        """Count the rows with DuckDB's parallel reader, or return None if it cannot be trusted.

        It cuts the file at line breaks, and so may misread it unless each line is a row.
        """
        with contextlib.suppress(Error), self._open_with_threads() as query:
            ((count,),) = self._rows(query).count("*").fetchall()
            return count if self._skipped + count == lines else None
        return None

    def _count_serially(self) -> int:
        """Count the rows with the serial reader, and find a memory limit that is enough for that.

        That reader keeps all that it has read, until it meets the limit.
        """
        limit = _FIRST_MEMORY_LIMIT
        while True:
            check_memory_fits(limit)
            self._memory_limit = 2 * limit  # Returning the rows takes more than counting them.
            with contextlib.suppress(LimitError), self._open(limit) as query:
                has_break = "contains(concat(*columns(*)), chr(10))"
                counts = self._rows(query).aggregate(f"count(*), count_if({has_break})")
                ((count, self._multiline_rows),) = counts.fetchall()
                return count
            limit *= 4

    def _open_with_threads(self) -> contextlib.AbstractContextManager[Query]:
        """It needs a memory limit, so its user must have another way for rows that exceed that."""
        return self._open(_THREADED_MEMORY_LIMIT, min(default_threads(), _MAX_THREADS))

    def _rows(
        self, query: Query, types: Sequence[str] = (), skips_header: bool = False
    ) -> duckdb.DuckDBPyRelation:
        columns = {f"column{n}": x for n, x in enumerate(types or ["varchar"] * self._width)}
        found = {"delim": self._delimiter, "skip": self._skipped, "columns": columns}
        arguments = self._arguments | found | {"header": skips_header, "auto_detect": False}
        return query("read_csv", parallel=self._memory_limit is None, **arguments)

    def _error(self, cause: str) -> Error:
        return super()._error(f"{cause}. {_ADVICE}" if "Number of Columns" in cause else cause)

    def _assumptions(self) -> Iterator[str]:
        file = repr(self.path.name)
        if self._skipped and self._dialect.skip_lines is None:
            yield f"Left out the first {self._skipped} lines of {file}, as a title or as empty."
        if 2 * sum(bool(re.fullmatch(NUMBER, name)) for name in self.names) > len(self.names):
            yield f"The header of {file} holds numbers; if it is a row, give --no-header."
        if self._is_spaced:
            yield f"Dropped the space after each delimiter in {file}, since its header has them."
        if self._multiline_rows:
            yield (
                f"{self._multiline_rows} rows of {file} have line breaks within quotes; "
                "if its quotes are only text, give --quote ''."
            )

    def read(self, start: int, batch_size: int, floats: Set[str]) -> Iterator[pa.RecordBatch]:
        """DuckDB parses numbers at little cost, but gives up at the first cell that is none."""
        done = 0
        if floats and not self._may_have_underscores:  # It would take `1_2` for 12.
            with contextlib.suppress(Error):
                for batch in self._batches(batch_size, floats):
                    done += len(batch)
                    yield batch
                return
        for batch in self._batches(batch_size, set()):
            yield batch[done:]
            done = max(done - len(batch), 0)

    def _batches(self, batch_size: int, floats: Set[str]) -> Iterator[pa.RecordBatch]:
        names = self.schema.names
        types = ["double" if name in floats else "varchar" for name in names]
        is_threaded = floats and self._memory_limit is None
        with self._open_with_threads() if is_threaded else self._open(self._memory_limit) as query:
            rows = self._rows(query, types, self._dialect.has_header)
            for batch in rows.to_arrow_reader(batch_size):
                yield pa.record_batch(list(map(self._tidy, batch.columns)), names)

    def _tidy(self, column: pa.Array) -> pa.Array:
        if column.type != pa.string():
            return column
        if column.null_count and self._width > 1:  # In a single column, a null is a blank line.
            column = column.fill_null("")
        return pc.ascii_ltrim(column, " ") if self._is_spaced else column

    def empty_rows(self, table: pa.Table) -> pa.ChunkedArray | None:
        is_empty = pa.scalar(True)
        for column in table.itercolumns():
            is_text = column.type == pa.string() and self._width > 1
            is_empty = pc.and_(is_empty, pc.equal(column, "") if is_text else column.is_null())
            if not pc.any(is_empty).as_py():
                return None
        return is_empty

    def explain(self) -> str:
        if len(self.schema) <= 1:
            causes = "A quote may not be closed, or --delimiter may be needed."
            return super().explain() or f"The file was read as one column. {_ADVICE} {causes}"
        return f"The header was taken from line {self._skipped + 1}. {_ADVICE}"


def _survey(file: IO[bytes]) -> tuple[int, bool]:
    """Count a file's lines, and say whether any but the first has an underscore."""
    first = file.readline(_MAX_LINE_BYTES)
    count, has_underscore, block = first.count(b"\n"), False, first or b"\n"
    for block in iter(functools.partial(file.read, _BLOCK_BYTES), b""):
        count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        has_underscore = has_underscore or b"_" in block
    return count + (not block.endswith(b"\n")), has_underscore
