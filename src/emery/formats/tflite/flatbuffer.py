"""Read a flatbuffer's tables and vectors, through the accessors of the `tflite` package."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import flatbuffers
import numpy as np
import tflite

from emery.base.dtypes import I64
from emery.base.errors import LimitError

Item = TypeVar("Item")

_MAX_READ_RATIO = 8
_TABLE_COST = 4 * _MAX_READ_RATIO  # Each table has at least the four bytes that point to it.


class FlatbufferReader:
    """Reads a flatbuffer within a budget that is proportional to its size.

    Tables and vectors can be shared, so a small file could otherwise take arbitrarily long to read.
    """

    def __init__(self, file_bytes: int) -> None:
        self._file_bytes, self._charged = file_bytes, 0

    def charge(self, count: int) -> None:
        """Count `count` more bytes or elements against the budget."""
        self._charged += count
        if self._charged > _MAX_READ_RATIO * self._file_bytes:
            raise LimitError(
                f"the TFLite model's parts overlap, and expand to over {_MAX_READ_RATIO} times "
                "its size; it may be damaged"
            )

    def tables(self, table: Any, field: str) -> list[Any]:
        if (count := getattr(table, f"{field}Length")()) > self._file_bytes // 4:
            raise ValueError(f"its list of {field} runs past the end")
        self.charge(_TABLE_COST * count)
        return list(map(getattr(table, field), range(count)))

    def numbers(self, table: Any, field: str) -> np.ndarray:
        self.charge(len(values := vector(table, field)))
        return values

    def text(self, encoded: bytes | None) -> str:
        self.charge(len(encoded or b""))
        return (encoded or b"").decode(errors="backslashreplace")


def vector(table: Any, field: str) -> np.ndarray:
    """Return a vector field as a view of the file."""
    is_empty = not getattr(table, f"{field}Length")()
    return np.zeros(0, I64) if is_empty else getattr(table, f"{field}AsNumpy")()


@functools.cache
def enum_names(enumeration: type) -> dict[int, str]:
    """Return the names of a generated enum's members, by value."""
    return {number: name for name, number in vars(enumeration).items() if isinstance(number, int)}


def union_table(kind: str, union: Any) -> Any:
    """Return a union's value as a table of the type named `kind`."""
    table = getattr(tflite, kind)()
    table.Init(union.Bytes, union.Pos)
    return table


def integer_field(table: Any, slot: int) -> int:
    """Read a 32-bit field by its number, where the `tflite` package has no accessor that serves."""
    return table.GetSlot(4 + 2 * slot, 0, flatbuffers.number_types.Int32Flags)


def has_elements(table: Any, slot: int) -> bool:
    """Whether the vector with this number, which is newer than the package, has any elements."""
    offset = table.Offset(4 + 2 * slot)
    return bool(offset and table.VectorLen(offset))


def checked_index(items: Sequence[Item], index: int) -> Item:
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to item {index} of {len(items)}")
    return items[index]
