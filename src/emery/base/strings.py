"""Tests on many strings at once, which run no Python code for each."""

from collections.abc import Iterable
from typing import Any


def are_all_str(items: Iterable[Any]) -> bool:
    try:
        # This checks each type and matches nothing, seven times as fast as `map(type, items)`.
        "".startswith(tuple(items), 1)
    except TypeError:
        return False
    return True
