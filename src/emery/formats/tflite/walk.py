"""Read the parts of a flatbuffer, through the accessors of the `tflite` package."""

import functools
from typing import Any

import numpy as np
import tflite

from emery.base.errors import LimitError

_MOST_READINGS = 8
_TABLE_COST = 4 * _MOST_READINGS  # Each table has at least the four bytes that point to it.


class Walk:
    """Parts may be shared, so a small file could take any time to read. This counts the work."""

    def __init__(self, file_bytes: int) -> None:
        self._file_bytes, self._spent = file_bytes, 0

    def spend(self, count: int) -> None:
        self._spent += count
        if self._spent > _MOST_READINGS * self._file_bytes:
            raise LimitError(
                f"the TFLite model's parts overlap, and stand for over {_MOST_READINGS} times "
                "its size; it may be damaged"
            )

    def tables(self, table: Any, field: str) -> list[Any]:
        if (count := getattr(table, f"{field}Length")()) > self._file_bytes // 4:
            raise ValueError(f"its list of {field} runs past the end")
        self.spend(_TABLE_COST * count)
        return list(map(getattr(table, field), range(count)))

    def numbers(self, table: Any, field: str) -> np.ndarray:
        self.spend(len(found := vector(table, field)))
        return found

    def text(self, stored: bytes | None) -> str:
        self.spend(len(stored or b""))
        return (stored or b"").decode(errors="backslashreplace")


def vector(table: Any, field: str) -> np.ndarray:
    """A view of the file."""
    is_empty = not getattr(table, f"{field}Length")()
    return np.zeros(0, np.int64) if is_empty else getattr(table, f"{field}AsNumpy")()


@functools.cache
def names_of(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if isinstance(number, int)}


def in_union(kind: str, stored: Any) -> Any:
    table = getattr(tflite, kind)()
    table.Init(stored.Bytes, stored.Pos)
    return table
