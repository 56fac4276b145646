"""Write tables as one Parquet, CSV, TSV or JSON Lines file."""

import base64
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from emery.base.errors import Error
from emery.batch._dialect import Format, table_format

_ROW_GROUP_BYTES, _MAX_BUFFERED_TABLES = 2**24, 512
_DICTIONARY_BYTES = 2**16  # A larger one is filled in vain by scores and row numbers.
# Nobody who gives such a name wants Parquet in it.
_OTHER_FORMATS = (
    *(".json", ".txt", ".xml", ".html", ".xls", ".xlsx", ".ods", ".npy", ".npz", ".pkl", ".h5"),
    *(
        ".arrow",
        ".feather",
        ".orc",
        ".avro",
        ".db",
        ".sqlite",
        ".gz",
        ".zip",
        ".bz2",
        ".xz",
        ".zst",
    ),
)
# A spreadsheet takes a cell that begins so for a formula, unless it is a number.
_FORMULA = r"^([\t\r]|\s*[=+\-@＝＋－＠])"
_SIGNED_NUMBER = r"^\s*[+-][0-9.,]*[0-9]\.?([eE][+-]?[0-9]+)?\s*$"
_TEXT = pa.large_string()
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def output_format(path: Path) -> Format:
    """Tell the format from the name. One that says nothing of it is Parquet."""
    if path.is_dir():
        raise Error(f"the output is one file, but {str(path)!r} is a folder")
    is_other = path.suffix.lower() in _OTHER_FORMATS and ".parquet" not in path.suffixes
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
                lines = _join(_json_object(table.column_names, _arrays_of(table)), "\n")
                stream.write(_concatenate(lines, np.array([0, len(lines)]), "")[0].as_buffer())
            return
        names = _as_spreadsheet_text(pa.array(schema.names, _TEXT)).to_pylist()
        options = pyarrow.csv.WriteOptions(delimiter="\t" if format_ == "tsv" else ",")
        cells_schema = _csv_table(schema.empty_table(), names, singles).schema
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
    return [_plain(column.combine_chunks()) for column in table.columns]


def _plain(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.DictionaryArray):
        return _plain(array.dictionary_decode())
    if isinstance(array, pa.ExtensionArray) and array.type.extension_name != "arrow.uuid":
        return _plain(array.storage)
    return array.cast(pa.float32()) if pa.types.is_float16(array.type) else array


def _is_number(type_: pa.DataType) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(is_kind(type_) for is_kind in kinds)


def _csv_table(table: pa.Table, header: list[str], singles: Collection[str]) -> pa.Table:
    columns = zip(table.column_names, _arrays_of(table), strict=True)
    return pa.table([_csv_cells(array, name in singles) for name, array in columns], header)


def _csv_cells(array: pa.Array, is_single: bool) -> pa.Array:
    """Numbers stay as they are, nested values become JSON, and the rest becomes text."""
    while is_single and isinstance(array.type, _LISTS):
        array = pc.list_element(array, 0)
    if _is_number(array.type):
        return array
    if pa.types.is_nested(array.type):
        return pc.if_else(array.is_valid(), _json(array), None)
    return _as_spreadsheet_text(_text(array))


def _as_spreadsheet_text(text: pa.Array) -> pa.Array:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    if not pc.any(is_formula := pc.match_substring_regex(text, _FORMULA)).as_py():
        return text
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, _SIGNED_NUMBER))
    return pc.if_else(is_formula, _join("'", text), text)


def _text(array: pa.Array) -> pa.Array:
    """Convert values that are not nested. Bytes become Base64."""
    kinds = pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary
    if any(is_kind(array.type) for is_kind in (*kinds, pa.types.is_binary_view)):
        return pa.array([x and base64.b64encode(x) for x in array.to_pylist()], _TEXT)
    if isinstance(array, pa.ExtensionArray) or pa.types.is_duration(array.type):
        return pa.array([x if x is None else str(x) for x in array.to_pylist()], _TEXT)
    return array.cast(_TEXT)


def _json(array: pa.Array) -> pa.Array:
    """Encode each value as JSON. That has no NaN or infinity, so they become null."""
    array = _plain(array)
    if isinstance(array, pa.MapArray):
        pairs = _join(_json(_text(array.keys)), ":", _json(array.items))
        text = _join("{", _concatenate(pairs, array.offsets.to_numpy(), ","), "}")
    elif isinstance(array.type, _LISTS):
        offsets = np.append(0, pc.list_value_length(array).fill_null(0).to_numpy().cumsum())
        text = _join("[", _concatenate(_json(array.flatten()), offsets, ","), "]")
    elif isinstance(array, pa.StructArray):
        text = _json_object(array.type.names, array.flatten())
    elif pa.types.is_floating(array.type):
        text = pc.if_else(pc.is_finite(array), array.cast(_TEXT), None)
    elif _is_number(array.type):
        text = array.cast(_TEXT)
    else:
        encoded = _text(array).dictionary_encode()
        quoted = pa.array(map(_quote, encoded.dictionary.to_pylist()), _TEXT)
        text = quoted.take(encoded.indices)
    return pc.if_else(array.is_valid(), text, None).fill_null("null")


_quote = json.JSONEncoder(ensure_ascii=False).encode


def _json_object(names: list[str], fields: list[pa.Array]) -> pa.Array:
    pieces: list[Any] = []
    for name, field in zip(names, fields, strict=True):
        pieces += f"{',' * bool(pieces)}{_quote(name)}:", _json(field)
    return _join("{", *pieces, "}")


def _join(*pieces: str | pa.Array) -> pa.Array:
    """Concatenate the pieces for each row."""
    texts = (pa.scalar(x, _TEXT) if isinstance(x, str) else x for x in (*pieces, ""))
    return pc.binary_join_element_wise(*texts)


def _concatenate(texts: pa.Array, offsets: np.ndarray, separator: str) -> pa.Array:
    """Join the texts between each two offsets."""
    lists = pa.LargeListArray.from_arrays(pa.array(offsets, pa.int64()), texts)
    return pc.binary_join(lists, pa.scalar(separator, _TEXT))
