"""Run all of a data set, and write the results as one Parquet file."""

from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from emery.base.atomic_files import replacing
from emery.batch._datasets import Rows

_ROW_GROUP_BYTES, _MOST_TABLES_HELD = 2**24, 512

# Told of each batch's count of rows, and of each failure among them: its identity and its error.
Progress = Callable[[int, list[tuple[dict[str, Any], str]]], None]


class Job:
    """`arguments` are those of a Predictor. What is wrong with them is refused at once."""

    def __init__(self, rows: Rows, arguments: dict[str, Any]) -> None:
        self.rows, self.arguments = rows, arguments
        self._predictor = rows.predictor(**arguments)
        self.schema = self._predictor(rows.schema.empty_table()).schema

    def in_process(self) -> Generator[pa.Table, None, None]:
        for part in range(len(self.rows.lengths)):
            yield from map(self._predictor, self.rows.read(part, self.arguments["batch_size"]))

    def save(self, tables: Iterable[pa.Table], path: Path, keys: list[str], told: Progress) -> None:
        """`keys` are the columns that identify a row. An earlier file stays until the end."""
        with replacing(path) as partial, pq.ParquetWriter(partial, self.schema) as writer:
            held, size = [], 0
            for table in tables:
                held.append(table.cast(self.schema))
                size += table.nbytes
                errors = table.columns[-1]
                failed = table.select(keys).filter(errors.is_valid()).to_pylist()
                told(len(table), list(zip(failed, errors.drop_null().to_pylist(), strict=True)))
                if size >= _ROW_GROUP_BYTES or len(held) >= _MOST_TABLES_HELD:
                    writer.write_table(pa.concat_tables(held))
                    held, size = [], 0
            if held:
                writer.write_table(pa.concat_tables(held))
