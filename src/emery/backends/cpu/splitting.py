"""Arithmetic for splitting a length into blocks."""

from typing import overload

from emery.base import dim
from emery.base.dim import Size


@overload
def even_split(length: int, max_part: int) -> tuple[int, int]: ...
@overload
def even_split(length: Size, max_part: Size) -> tuple[Size, Size]: ...
def even_split(length: Size, max_part: Size) -> tuple[Size, Size]:
    """Split a length into the fewest nearly equal parts of at most `max_part` (or 1, if larger).

    Returns the number of parts and the length of the longest. Both are 0 for a length of 0.
    """
    parts = dim.ceil_divide(length, dim.maximum(max_part, 1))
    return parts, dim.ceil_divide(length, dim.maximum(parts, 1))
