"""Encode a column's cells as text or JSON, a whole column at a time."""

import base64
import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emery.batch._arrow_types import LISTS, is_binary, is_number

TEXT = pa.large_string()


def unwrap(array: pa.Array) -> pa.Array:
    """Take off the encodings that Arrow's casts and its CSV writer do not see through."""
    if isinstance(array, pa.DictionaryArray):
        return unwrap(array.dictionary_decode())
    if isinstance(array, pa.ExtensionArray) and array.type.extension_name != "arrow.uuid":
        return unwrap(array.storage)
    return array.cast(pa.float32()) if pa.types.is_float16(array.type) else array


def to_text(array: pa.Array) -> pa.Array:
    """Convert values that are not nested. Bytes become Base64."""
    if is_binary(array.type):
        return pa.array([x and base64.b64encode(x) for x in array.to_pylist()], TEXT)
    if isinstance(array, pa.ExtensionArray) or pa.types.is_duration(array.type):
        return pa.array([x if x is None else str(x) for x in array.to_pylist()], TEXT)
    return array.cast(TEXT)


def to_json(array: pa.Array) -> pa.Array:
    """Encode each value as JSON. That has no NaN or infinity, so they become null."""
    array = unwrap(array)
    if isinstance(array, pa.MapArray):
        pairs = join(to_json(to_text(array.keys)), ":", to_json(array.items))
        text = join("{", concatenate(pairs, array.offsets.to_numpy(), ","), "}")
    elif isinstance(array.type, LISTS):
        offsets = np.append(0, pc.list_value_length(array).fill_null(0).to_numpy().cumsum())
        text = join("[", concatenate(to_json(array.flatten()), offsets, ","), "]")
    elif isinstance(array, pa.StructArray):
        text = to_json_objects(array.type.names, array.flatten())
    elif pa.types.is_floating(array.type):
        text = pc.if_else(pc.is_finite(array), array.cast(TEXT), None)
    elif is_number(array.type):
        text = array.cast(TEXT)
    else:
        encoded = to_text(array).dictionary_encode()
        quoted = pa.array(map(_quote, encoded.dictionary.to_pylist()), TEXT)
        text = quoted.take(encoded.indices)
    return pc.if_else(array.is_valid(), text, None).fill_null("null")


_quote = json.JSONEncoder(ensure_ascii=False).encode


def to_json_objects(names: list[str], fields: list[pa.Array]) -> pa.Array:
    pieces: list[Any] = []
    for name, field in zip(names, fields, strict=True):
        pieces += f"{',' * bool(pieces)}{_quote(name)}:", to_json(field)
    return join("{", *pieces, "}")


def join(*pieces: str | pa.Array) -> pa.Array:
    """Concatenate the pieces for each row."""
    texts = (pa.scalar(x, TEXT) if isinstance(x, str) else x for x in (*pieces, ""))
    return pc.binary_join_element_wise(*texts)


def concatenate(texts: pa.Array, offsets: np.ndarray, separator: str) -> pa.Array:
    """Join the texts between each two offsets."""
    lists = pa.LargeListArray.from_arrays(pa.array(offsets, pa.int64()), texts)
    return pc.binary_join(lists, pa.scalar(separator, TEXT))
