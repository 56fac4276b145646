"""Parse numbers that a table holds as text."""

import contextlib
import json
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emery.base.dtypes import FLOATS
from emery.base.errors import DtypeMismatchError

NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
_INTEGER = r"-?[0-9]{1,18}"  # It fits i64.
# How R, SQL, Python and spreadsheets write a missing value.
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", r"\N")
_BOOLEANS = {"true": True, "false": False}


def parse_numbers(
    text: pa.Array, dtype: np.dtype, decimal_comma: bool
) -> tuple[pa.Array, np.ndarray | None]:
    """Parse a column, in which a missing value becomes null.

    Also return a mask of the cells that are left for `parse_cell`, or None if there are none.
    """
    type_, pattern = (pa.float64(), NUMBER) if dtype in FLOATS else (pa.int64(), _INTEGER)
    if decimal_comma:  # A point may group thousands there, so it must not parse.
        text = pc.replace_substring(pc.replace_substring(text, ".", "_"), ",", ".")
    with contextlib.suppress(pa.ArrowInvalid):
        return text.cast(type_), None
    text = pc.utf8_trim_whitespace(text)
    text = pc.if_else(pc.is_in(text, pa.array(_MISSING)), None, text)
    if dtype not in FLOATS:  # pandas writes integers as floats if any is missing.
        text = pc.replace_substring_regex(text, r"^(-?[0-9]+)\.0*$", r"\1")
    with contextlib.suppress(pa.ArrowInvalid):
        return text.cast(type_), None
    is_other = pc.invert(pc.match_substring_regex(text, f"^({pattern})$")).fill_null(False)
    return pc.if_else(is_other, None, text).cast(type_), is_other.to_numpy(zero_copy_only=False)


def parse_cell(text: str, decimal_comma: bool) -> Any:
    """Parse a number, a boolean or a JSON list. A missing value is None."""
    if (text := text.strip()) in _MISSING:
        return None
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    with contextlib.suppress(ValueError, RecursionError):
        if text.startswith("["):
            return json.loads(text)
        if "_" not in text and not (decimal_comma and "." in text):
            number = text.replace(",", ".") if decimal_comma else text
            return int(number) if number.lstrip("+-").isdecimal() else float(number)
    if text.startswith("["):
        cause = "is not a JSON list"
    elif not re.fullmatch(r"[+-]?[0-9][0-9.,'\s]*([eE][+-]?[0-9]+)?", text):
        cause = "is not a number"
    elif not decimal_comma and text.count(",") == 1 and "." not in text:
        cause = "has a comma: give --decimal-comma, or save it without thousands separators"
    else:
        cause = f"is not a number with a decimal {'comma' if decimal_comma else 'point'}"
        cause += " and no thousands separators"
    raise DtypeMismatchError(f"{text!r:.80} {cause}")
