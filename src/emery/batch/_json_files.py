"""JSON Lines files: objects whose keys are the columns, with types that all the rows decide."""

import json
import re
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from emery.batch._dialect import Dialect
from emery.batch._text_files import Query, TextFile, literal

_LAYOUT: dict[str, Any] = {"format": "auto"}  # An array of objects is read too.
_DETECTION: dict[str, Any] = {
    "records": "true",
    "sample_size": -1,
    "dateformat": "none",  # No text has this format, so dates stay as they are written.
    "timestampformat": "none",
    "map_inference_threshold": -1,  # However many keys there are, and however rare.
    "field_appearance_threshold": 0,
}
_SCALAR_TYPES = ("boolean", "bigint", "ubigint", "double")  # Any other scalar is read as text.
_MAX_FIELDS = 256  # An object with more keys in all is a map, and would make each row that wide.
_MAX_EXACT_INTEGER = 2**53


class JsonLinesFile(TextFile):
    _FORMAT = "JSON Lines"

    def __init__(self, path: Path, dialect: Dialect) -> None:
        super().__init__(path, dialect)
        self.schema, self.length = pa.schema([]), 0
        with self._open() as query:
            objects = query("read_json_objects", **_LAYOUT)
            if objects.limit(1).fetchall():
                found = query("read_json", **_LAYOUT, **_DETECTION)
                self._check_keys(objects, found.columns)
                columns = zip(found.columns, found.types, strict=True)
                self._types = {name: str(_as_written(type_)) for name, type_ in columns}
                self._scan(query)
        self.names = self.schema.names

    def read(self, start: int, batch_size: int, floats: Set[str]) -> Iterator[pa.RecordBatch]:
        with self._open() as query:
            yield from self._rows(query).to_arrow_reader(batch_size)

    def _rows(self, query: Query) -> duckdb.DuckDBPyRelation:
        return query("read_json", **_LAYOUT, records="true", columns=self._types)

    def _scan(self, query: Query) -> None:
        """Check and count the rows. A column with integers that f64 would round becomes text."""
        floats = {n: name for n, name in enumerate(self._types, 1) if self._types[name] == "DOUBLE"}
        checks = (f"bool_or(isfinite(#{n}) and abs(#{n}) >= {_MAX_EXACT_INTEGER})" for n in floats)
        totals = self._rows(query).aggregate(", ".join(["count(*)", *checks]))
        ((self.length, *are_large),) = totals.fetchall()
        for name, is_large in zip(floats.values(), are_large, strict=True):
            self._types[name] = "VARCHAR" if is_large else "DOUBLE"
        self.schema = self._rows(query).limit(0).to_arrow_reader().schema

    def _check_keys(self, objects: duckdb.DuckDBPyRelation, names: list[str]) -> None:
        """Refuse keys that differ only in case. DuckDB renames one to KEY_1, and finds no value."""
        lowered = {name.lower() for name in names}
        for name in names:
            if (match := re.fullmatch(r"(.*)_\d+", name, re.S)) and match[1].lower() in lowered:
                spellings = {json.dumps(name, ensure_ascii=flag) for flag in (False, True)}
                tests = (f"contains(#1, {literal(spelling)})" for spelling in spellings)
                if not objects.filter(" or ".join(tests)).limit(1).fetchall():
                    raise self._error(f"it has the key {match[1]!r} in different letter cases")


def _as_written(type_: Any) -> Any:
    """Replace the types that DuckDB guesses from text, such as UUID, and mixed ones, with text."""
    if type_.id == "list":
        return duckdb.list_type(_as_written(type_.child))
    if type_.id == "struct" and len(type_.children) <= _MAX_FIELDS:
        return duckdb.struct_type({name: _as_written(child) for name, child in type_.children})
    return type_ if type_.id in _SCALAR_TYPES else duckdb.string_type()
