"""Write tables as one Parquet, CSV, TSV or JSON Lines file."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from emery.base.errors import Error
from emery.batch._arrow_types import LISTS, is_number
from emery.batch._dialect import Format, table_format
from emery.batch._text_cells import (
    TEXT,
    concatenate,
    join,
    to_json,
    to_json_objects,
    to_text,
    unwrap,
)

_ROW_GROUP_BYTES, _MAX_BUFFERED_TABLES = 2**24, 512
_DICTIONARY_BYTES = 2**16  # A larger one is filled in vain by scores and row numbers.
# Nobody who gives such a name wants Parquet in it.
_OTHER_FORMATS = r"\.(json|txt|xml|html|xlsx?|ods|np[yz]|pkl|h5|arrow|feather|orc|avro|db|sqlite)"
_ARCHIVES = r"\.(gz|zip|bz2|xz|zst)"
# A spreadsheet takes a cell that begins so for a formula, unless it is a number.
_FORMULA = r"^([\t\r]|\s*[=+\-@＝＋－＠])"
_SIGNED_NUMBER = r"^\s*[+-][0-9.,]*[0-9]\.?([eE][+-]?[0-9]+)?\s*$"


def output_format(path: Path) -> Format:
    """Tell the format from the name. One that says nothing of it is Parquet."""
    if path.is_dir():
        raise Error(f"the output is one file, but {str(path)!r} is a folder")
    is_named_otherwise = re.fullmatch(f"{_OTHER_FORMATS}|{_ARCHIVES}", path.suffix.lower())
    is_other = is_named_otherwise and ".parquet" not in path.suffixes
    if not (found := table_format(path)) and is_other:
        raise Error(f"cannot write {str(path)!r}: name it .parquet, .csv, .tsv or .jsonl")
    return found or "parquet"


def write_tables(
    tables: Iterable[pa.Table], schema: pa.Schema, path: Path, singles: Collection[str]
) -> None:
    """Write tables of one schema, in the format of the path's name.

    The lists in the columns `singles` hold one element, which a CSV has without brackets.
    """
    if (format_ := output_format(path)) == "parquet":
        settings = {"dictionary_pagesize_limit": _DICTIONARY_BYTES}
        with path.open("wb") as file, pq.ParquetWriter(file, schema, **settings) as writer:
            for row_group in _row_groups(tables):
                writer.write_table(row_group)
        return
    compression = "gzip" if path.suffix.lower() == ".gz" else None
    with path.open("wb") as file, pa.output_stream(file, compression) as stream:
        if format_ == "jsonl":
            for table in filter(len, tables):
                lines = join(to_json_objects(table.column_names, _arrays_of(table)), "\n")
                stream.write(concatenate(lines, np.array([0, len(lines)]), "")[0].as_buffer())
            return
        names = _as_spreadsheet_text(pa.array(schema.names, TEXT)).to_pylist()
        options = pyarrow.csv.WriteOptions(delimiter="\t" if format_ == "tsv" else ",")
        cells_schema = _csv_table(pa.Table.from_batches([], schema), names, singles).schema
        with pyarrow.csv.CSVWriter(stream, cells_schema, write_options=options) as writer:
            for table in tables:
                writer.write_table(_csv_table(table, names, singles))


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    buffered, size = [], 0
    for table in filter(len, tables):
        buffered.append(table)
        size += table.nbytes
        if size >= _ROW_GROUP_BYTES or len(buffered) >= _MAX_BUFFERED_TABLES:
            yield pa.concat_tables(buffered)
            buffered, size = [], 0
    if buffered:
        yield pa.concat_tables(buffered)


def _arrays_of(table: pa.Table) -> list[pa.Array]:
    return [unwrap(column.combine_chunks()) for column in table.columns]


def _csv_table(table: pa.Table, header: list[str], singles: Collection[str]) -> pa.Table:
    columns = zip(table.column_names, _arrays_of(table), strict=True)
    return pa.table([_csv_cells(array, name in singles) for name, array in columns], header)


def _csv_cells(array: pa.Array, is_single: bool) -> pa.Array:
    """Numbers stay as they are, nested values become JSON, and the rest becomes text."""
    while is_single and isinstance(array.type, LISTS):
        array = pc.list_element(array, 0)
    if is_number(array.type):
        return array
    if pa.types.is_nested(array.type):
        return pc.if_else(array.is_valid(), to_json(array), None)
    return _as_spreadsheet_text(to_text(array))


def _as_spreadsheet_text(text: pa.Array) -> pa.Array:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    if not pc.any(is_formula := pc.match_substring_regex(text, _FORMULA)).as_py():
        return text
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, _SIGNED_NUMBER))
    return pc.if_else(is_formula, join("'", text), text)
