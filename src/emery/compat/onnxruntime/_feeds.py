"""Convert a run's feeds as onnxruntime does, where that accepts more than `Model.run`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from emery.base.strings import are_all_str
from emery.compat.onnxruntime import _errors
from emery.compat.onnxruntime._descriptions import NodeArg, tensor_dtype
from emery.compat.onnxruntime._values import OrtValue

# Bytes are left to be decoded. onnxruntime would turn them into "b'...'".
_to_strings = np.frompyfunc(lambda item: item if isinstance(item, bytes) else str(item), 1, 1)


class FeedConverter:
    """Converts the feeds of one session, and judges them when a run fails."""

    def __init__(self, inputs: Iterable[NodeArg]) -> None:
        self._inputs = {item.name: item for item in inputs}
        self._strings = {n for n, item in self._inputs.items() if item.type == "tensor(string)"}

    def convert(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Unwrap each `OrtValue`, give lists their inputs' types, and skip each None."""
        feeds = {}
        for name, feed in given.items():
            if type(feed) is not np.ndarray:
                feed = feed._value if isinstance(feed, OrtValue) else feed
                if feed is None:
                    continue
                if isinstance(feed, list) and self._is_tensor(name):
                    feed = self._convert_list(name, feed)
            if name in self._strings and isinstance(feed, np.ndarray) and feed.dtype.hasobject:
                feed = feed if are_all_str(feed.ravel().tolist()) else _strings_of(feed)
            feeds[name] = feed
        return feeds

    def blame(self, feeds: Mapping[str, Any], error: Exception) -> Exception | None:
        """The exception for a run that failed because a feed is not what its input declares."""
        for name, feed in feeds.items():
            if not self._is_tensor(name) or isinstance(feed, Mapping):
                continue
            if not isinstance(feed, np.ndarray):
                return RuntimeError(error)
            if (declared := self._inputs[name].shape) and not _fits(feed.shape, declared):
                return _errors.make_error(_errors.InvalidArgument, error)
        return None

    def _is_tensor(self, name: str) -> bool:
        return name in self._inputs and self._inputs[name].type.startswith("tensor")

    def _convert_list(self, name: str, items: list[Any]) -> np.ndarray:
        type_ = self._inputs[name].type
        try:
            return np.array(items, tensor_dtype(type_))
        except (ValueError, TypeError, OverflowError) as error:
            raise RuntimeError(f"the list for input {name!r} is no {type_}: {error}") from None


def _strings_of(objects: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Printing a NaN can raise that flag.
        return _to_strings(objects, out=np.empty(objects.shape, object))


def _fits(shape: tuple[int, ...], declared: list[Any]) -> bool:
    return len(shape) == len(declared) and all(
        size == axis for size, axis in zip(shape, declared, strict=True) if isinstance(axis, int)
    )
