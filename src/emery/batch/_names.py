"""Match columns by their names, and name new ones."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from emery.base.errors import VariableNotFoundError, list_names

_WILDCARDS = {"*": ".*", "?": "."}


def unused_name(name: str, taken: Collection[str]) -> str:
    """Prefix underscores to a name until it is not taken."""
    while name in taken:
        name = f"_{name}"
    return name


def select_columns(items: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the columns that names and patterns select. `!ITEM` leaves out what ITEM selects."""
    selected: list[str] = []
    for item in items:
        if item.startswith("!") and item not in names:
            left_out = set(_matches(item[1:], names))
            selected = [name for name in selected or names if name not in left_out]
        else:
            selected += _matches(item, names)
    counts = Counter(names)
    if repeated := [name for name in selected if counts[name] > 1]:
        raise VariableNotFoundError(f"the data has several columns named {repeated[0]!r}")
    if not selected:
        raise VariableNotFoundError(f"{list_names(items)} leaves no column")
    return selected


def _matches(item: str, names: Sequence[str]) -> list[str]:
    """Return the column of a name, or a pattern's in their order. Case counts only if it must."""
    if item in names:
        return [item]
    pieces = re.findall(r"\*+|.", item.strip(), re.DOTALL)
    pattern = "".join(_WILDCARDS.get(piece[0]) or re.escape(piece) for piece in pieces)
    found = [name for name in names if re.fullmatch(pattern, name.strip(), re.S | re.I)]
    # If one column is `f1` and another `F1`, the case is all that tells them apart.
    if len({name.strip().lower() for name in found}) < len(set(found)):
        exact = [name for name in found if re.fullmatch(pattern, name.strip(), re.S)]
        if not exact:
            raise VariableNotFoundError(f"{item!r} could mean any of {list_names(found)}")
        return exact
    if not found:
        raise VariableNotFoundError(f"the data has no column {item!r}, but {list_names(names)}")
    return found
