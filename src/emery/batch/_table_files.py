"""The interface of one file of rows, and its implementation for Parquet."""

import bisect
import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Set
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from emery.base.errors import Error

_READ_BUFFER_BYTES = 2**20


class TableFile(ABC):
    """A file that has been checked and counted. It holds nothing open, so it can be pickled.

    Attributes:
        names: the columns that can feed an input. A name is repeated if the file repeats it.
        length: the number of rows, with any empty ones.
        size: roughly the bytes that they take in memory.
        notes: what the user should know about how it was read.
    """

    path: Path
    schema: pa.Schema
    names: list[str]
    length: int
    size: int
    notes: tuple[str, ...] = ()

    @abstractmethod
    def read(self, start: int, batch_size: int, floats: Set[str]) -> Iterator[pa.RecordBatch]:
        """Yield the rows from `start` on, which must be a result of `seek`.

        The columns `floats` may be parsed to f64 if they are text, in the first batches or in all.
        """

    def seek(self, row: int) -> int:
        """Return the last row up to this one that reading can start at."""
        return 0

    def empty_rows(self, table: pa.Table) -> pa.ChunkedArray | None:
        """Return a mask of those that only space out the others, or None if there are none."""
        return None

    def explain(self) -> str:
        """Say what may have gone wrong in the reading, if the columns are not as expected."""
        return "" if self.schema else "The file is empty."


class ParquetFile(TableFile):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self.schema = file.schema_arrow
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        if len(set(self.schema.names)) < len(self.schema):
            raise Error(f"{str(path)!r} has several columns of one name")
        self.names, self.size = self.schema.names, sum(group.total_byte_size for group in groups)
        *self._starts, self.length = itertools.accumulate((g.num_rows for g in groups), initial=0)

    def seek(self, row: int) -> int:
        return self._starts[bisect.bisect(self._starts, row) - 1]

    def read(self, start: int, batch_size: int, floats: Set[str]) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            for group in range(self._starts.index(start), len(self._starts)):
                for batch in file.iter_batches(batch_size, [group], use_threads=False):
                    batch.validate(full=True)  # The reader does not check that text is UTF-8.
                    yield batch

    @contextlib.contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(
                self.path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False
            ) as file:
                yield file
        except (OSError, pa.ArrowException, UnicodeError) as error:
            is_named_so = self.path.suffix.lower() in (".parquet", ".pq")
            hint = "" if is_named_so else " A table of text must be named .csv, .tsv or .jsonl."
            raise Error(f"cannot read {str(self.path)!r} as Parquet: {error}{hint}") from None
