"""Run a model on a whole data set, and write the results as one Parquet file."""

from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from emery.base.atomic_files import replace_atomically
from emery.batch._datasets import Rows

_ROW_GROUP_BYTES, _MAX_BUFFERED_TABLES = 2**24, 512

# Called with each batch's row count, and the identity and error of each row that failed.
Progress = Callable[[int, list[tuple[dict[str, Any], str]]], None]


class Job:
    """A data set and the arguments of the Predictor to run on it, which are validated at once."""

    def __init__(self, rows: Rows, arguments: dict[str, Any]) -> None:
        self.rows, self.arguments = rows, arguments
        self._predictor = rows.predictor_class(**arguments)
        self.schema = self._predictor(rows.schema.empty_table()).schema

    def run_in_process(self) -> Generator[pa.Table, None, None]:
        """Run the job in this process, yielding each batch's results."""
        for part in range(len(self.rows.lengths)):
            yield from map(self._predictor, self.rows.read(part, self.arguments["batch_size"]))

    def save(
        self, tables: Iterable[pa.Table], path: Path, keys: list[str], on_progress: Progress
    ) -> None:
        """Write the results to a Parquet file. An existing file is replaced only at the end.

        `keys` are the columns that identify a failed row to the progress callback.
        """
        with replace_atomically(path) as partial, pq.ParquetWriter(partial, self.schema) as writer:
            buffered, size = [], 0
            for table in tables:
                buffered.append(table.cast(self.schema))
                size += table.nbytes
                errors = table.columns[-1]  # A Predictor puts this column last.
                failed = table.select(keys).filter(errors.is_valid()).to_pylist()
                on_progress(
                    len(table), list(zip(failed, errors.drop_null().to_pylist(), strict=True))
                )
                if size >= _ROW_GROUP_BYTES or len(buffered) >= _MAX_BUFFERED_TABLES:
                    writer.write_table(pa.concat_tables(buffered))
                    buffered, size = [], 0
            if buffered:
                writer.write_table(pa.concat_tables(buffered))
