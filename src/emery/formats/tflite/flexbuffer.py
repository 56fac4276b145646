"""Read a custom operator's options from a FlexBuffers map."""

import struct
from collections.abc import Mapping

from flatbuffers import flexbuffers

from emery.base.errors import ModelError


def read_numbers(contents: bytes, defaults: Mapping[str, float]) -> dict[str, float]:
    """Return the number for each key of `defaults`, as its default's type."""
    try:
        entries = flexbuffers.GetRoot(contents).AsMap
        return {key: _number(entries, key, default) for key, default in defaults.items()}
    except (
        struct.error,
        LookupError,
        TypeError,
        ValueError,
        OverflowError,
        AssertionError,
    ) as error:
        raise ModelError(f"its options are cut short or damaged: {error}") from None


def _number(entries: flexbuffers.Map, key: str, default: float) -> float:
    try:
        entry = entries[key]
    except KeyError:
        return default
    if entry.IsNull:
        return default
    if not (entry.IsNumeric or entry.IsBool):
        raise TypeError(f"{key} is not a number")
    return type(default)(entry.Value)
