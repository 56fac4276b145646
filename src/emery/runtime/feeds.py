"""Check the names and the feeds of a call, and convert the feeds to what programs take."""

from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any, TypeVar

import numpy as np

from emery.base import tuning
from emery.base.dtypes import BOOL, COMPLEX, FLOATS, MINIFLOATS, short_name
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, VariableNotFoundError
from emery.base.memory import check_memory_fits, reporting_out_of_memory
from emery.base.strings import are_all_str
from emery.base.types import Boxed, MapOf, OptionalOf, PartialTensorType, SequenceOf, Type

Item = TypeVar("Item")


def resolve_aliases(items: Mapping[str, Item], aliases: Mapping[str, str]) -> dict[str, Item]:
    """Key the items by the inputs' canonical names. Naming an input twice is an error."""
    resolved: dict[str, Item] = {}
    for name, item in items.items():
        if (canonical := aliases.get(name, name)) in resolved:
            raise VariableNotFoundError(f"input {canonical!r} is given twice, also as {name!r}")
        resolved[canonical] = item
    return resolved


def output_names(outputs: Iterable[str]) -> tuple[str, ...]:
    """Validate one output name or several, and drop the repeats."""
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    if not names or not all(isinstance(name, str) for name in names):
        raise VariableNotFoundError(f"outputs must be one or more names, not {names!r}")
    return tuple(dict.fromkeys(names))


def convert_feed(name: str, feed: Any, type_: Type) -> Any:
    """Convert a feed to the value that a program takes for an input of this type."""
    if not isinstance(type_, Boxed):
        return convert_array(name, feed, type_.dtype)
    match type_:
        case PartialTensorType(dtype):
            return convert_array(name, feed, dtype)
        case OptionalOf(content):
            return None if feed is None else convert_feed(name, feed, content)
        case SequenceOf(item) if isinstance(feed, list | tuple):
            return [convert_feed(f"{name}[{index}]", part, item) for index, part in enumerate(feed)]
        case MapOf(key, value) if isinstance(feed, Mapping):
            keys = convert_array(f"{name}.keys()", list(feed), key)
            values = convert_array(f"{name}.values()", list(feed.values()), value)
            if keys.ndim == values.ndim == 1:
                return dict(zip(keys.tolist(), values.tolist(), strict=True))
    raise DtypeMismatchError(f"input {name!r} must be a {type_}, but is {feed!r:.80}")


def convert_array(name: str, feed: Any, dtype: np.dtype) -> np.ndarray:
    """Convert a feed to a contiguous, aligned array of `dtype`, copying only if necessary."""
    if dtype.hasobject:
        return _convert_strings(name, feed)
    if type(feed) is np.ndarray and feed.dtype == dtype:
        flags = feed.flags
        if flags.c_contiguous and flags.aligned:
            return feed
        if feed.nbytes <= tuning.SMALL_FEED_BYTES:
            return feed.copy()
    try:
        array = np.asarray(feed)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DimensionMismatchError(f"input {name!r} is not an array: {error}") from None
    if short_name(array.dtype) != short_name(dtype) and not _can_convert(feed, array, dtype):
        found = _describe_feed(feed, array)
        raise DtypeMismatchError(f"input {name!r} must be {short_name(dtype)}, but {found}")
    # A broadcast array can be far larger than the memory that it occupies before the copy.
    check_memory_fits(array.size * dtype.itemsize)
    with reporting_out_of_memory(f"to copy input {name!r}"):
        return np.require(array, dtype, ["C", "A", "E"])


def _describe_feed(feed: Any, array: np.ndarray) -> str:
    """Say what a feed of the wrong type is or holds, as the end of an error message."""
    if array.dtype.kind not in "OSU":
        return f"is {short_name(array.dtype)}"
    items = np.asarray(feed, object).flat if array.ndim else ()
    non_numbers = (
        f"holds {item!r:.80}" for item in items if not isinstance(item, Number | np.bool_)
    )
    return next(non_numbers, f"is {type(feed).__name__}")


def _convert_strings(name: str, feed: Any) -> np.ndarray:
    kind = feed.dtype.kind if type(feed) is np.ndarray else None
    # Given a dtype, NumPy would make a view of an unpickled array, and the driver no shortcut.
    array = np.asarray(feed, None if kind == "O" else object, order="C")
    if kind != "U":
        check_strings(name, array)
    return array


def check_strings(name: str, array: np.ndarray) -> None:
    """Raise unless each element of an array of objects is a `str` or `bytes`."""
    if array.size == 1 and type(array.item()) is str:
        return
    items = array.ravel().tolist()
    for kind in () if are_all_str(items) else dict.fromkeys(map(type, items)):
        if not issubclass(kind, (str, bytes)):
            raise DtypeMismatchError(f"input {name!r} must hold strings, not {kind.__name__}")


def _can_convert(feed: Any, array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether a feed of Python numbers, which have no dtype, may take `dtype`.

    They must be of a compatible kind, and for an integer dtype also in range.
    """
    if isinstance(feed, np.generic) or not isinstance(feed, list | tuple | int | float):
        return False
    if not array.size or dtype in FLOATS | MINIFLOATS | COMPLEX:
        return array.dtype.kind in ("biufc" if dtype in COMPLEX else "biuf")
    return (
        dtype != BOOL and array.dtype.kind in "biu" and bool((array.astype(dtype) == array).all())
    )
