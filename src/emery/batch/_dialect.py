"""The formats of tables, by the names of their files, and the options of those that are text."""

import io
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from emery.base.errors import Error

Format = Literal["parquet", "csv", "tsv", "jsonl"]
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".csv.gz"), "csv"),
    **dict.fromkeys((".tsv", ".tab", ".tsv.gz"), "tsv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz"), "jsonl"),
}


def table_format(path: str | PurePath) -> Format | None:
    name = str(path).lower()
    return next((found for suffix, found in _FORMATS.items() if name.endswith(suffix)), None)


@dataclass(frozen=True)
class Dialect:
    """How a table of text is written. DuckDB detects a delimiter or skip that is None.

    Attributes:
        escape: what precedes a quote within a field, if it is not doubled.
        skip_lines: the number of lines above the header.
        encoding: a name of Python's for it, or None for UTF-8.
    """

    delimiter: str | None = None
    quote: str = '"'
    escape: str | None = None
    skip_lines: int | None = None
    has_header: bool = True
    encoding: str | None = None

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise Error(f"there is no text encoding named {self.encoding!r}") from None
