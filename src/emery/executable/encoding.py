"""Encode plain data as JSON, with its arrays and bytes stored beside it.

Lists, strings, integers, finite floats, booleans and None are JSON's own. Anything else is an
object with a single key, its tag. Decoding runs no code that the data names.
"""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from emery.base import dim, errors, types
from emery.base.dim import Size, Symbolic
from emery.base.dtypes import OBJECT, SUPPORTED, U8, dtype_named, short_name
from emery.base.target import Target
from emery.executable import model, programs
from emery.executable.code import CodeImage

# Stores bytes, and returns their offset.
Store = Callable[[np.ndarray], int]

_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *(types.TensorType, types.UnknownType, types.PartialTensorType),
        *(types.SequenceOf, types.MapOf, types.OptionalOf),
        *(programs.SizeProgram, programs.SegmentData, programs.NumpyStepData, programs.Variables),
        *(programs.SizeTensorData, programs.ProgramData, programs.BodyData),
        *(model.SpecializationKey, model.Interface, model.KVCache, model.HistoryBuffer),
        *(model.StreamData, model.Signature, model.Executable, CodeImage, Target),
    )
}
_JSON_TYPES = frozenset([str, int, bool, type(None)])
# What decoding raises for text that `encode` did not write.
DECODING_ERRORS = ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError


class NotPlainDataError(Exception):
    """Something that is to be stored exists only in this process."""


def encode(value: Any, store: Store) -> bytes:
    """Encode a value, passing its arrays and bytes to `store` in the order in which they occur."""

    def stored(data: np.ndarray) -> list[int]:
        return [store(data), data.nbytes]

    def convert(item: Any) -> Any:
        kind = type(item)
        if kind in _JSON_TYPES:
            return item
        if kind is list:
            return [part if type(part) in _JSON_TYPES else convert(part) for part in item]
        if kind is float:
            return item if math.isfinite(item) else {"float": repr(item)}
        if kind is tuple:
            return {"tuple": convert(list(item))}
        if kind is dict:
            return {"dict": [convert(list(item)), convert(list(item.values()))]}
        if kind is bytes or kind is memoryview:
            return {"bytes" if kind is bytes else "view": stored(np.frombuffer(item, U8))}
        if kind is np.ndarray and item.dtype == OBJECT:
            return {"objects": [list(item.shape), convert(item.ravel().tolist())]}
        if kind is np.ndarray:
            data = np.ascontiguousarray(item).reshape(-1).view(U8)
            return {"array": [convert(item.dtype), list(item.shape), stored(data)]}
        if isinstance(item, str):
            return str.__str__(item)
        if isinstance(item, np.generic):
            return {"scalar": convert(np.asarray(item))}
        if isinstance(item, np.dtype):
            return _encode_dtype(item)
        if kind is Symbolic:
            return _encode_size(item)
        if _RECORDS.get(kind.__name__) is kind:
            return {kind.__name__: convert([getattr(item, name) for name in kind.__match_args__])}
        if isinstance(item, errors.Error) and getattr(errors, kind.__name__, None) is kind:
            return {"error": [kind.__name__, str(item)]}
        raise NotPlainDataError(f"{item!r:.80} is not plain data")

    return json.dumps(convert(value), separators=(",", ":")).encode()


def decode(text: bytes, data: memoryview, has_records: bool = True) -> Any:
    """Decode a value. Its arrays are read-only views of `data`, into which its offsets point.

    Without `has_records`, only Python's and NumPy's own types are accepted, which suits text from
    an unknown source.
    """

    def view(span: list[int]) -> memoryview:
        start, size = span
        if not 0 <= start <= start + size <= len(data):
            raise ValueError("an offset is outside the data")
        return data[start : start + size]

    def array(fields: list[Any]) -> np.ndarray:
        dtype, shape, span = fields
        return np.frombuffer(view(span), dtype).reshape(shape)

    decoders = _BASIC_DECODERS | {"view": view, "bytes": lambda s: bytes(view(s)), "array": array}
    if has_records:
        decoders |= _RECORD_DECODERS

    def convert(tagged: dict[str, Any]) -> Any:
        ((tag, fields),) = tagged.items()
        return decoders[tag](fields)

    return json.loads(text, object_hook=convert)


def _encode_dtype(dtype: np.dtype) -> dict[str, Any]:
    if dtype.names:
        fields = [[name, _encode_dtype(dtype[name])] for name in dtype.names]
        if dtype.isnative and np.dtype([(name, dtype[name]) for name in dtype.names]) == dtype:
            return {"struct": fields}
    elif dtype in SUPPORTED and dtype.isnative:
        return {"dtype": short_name(dtype)}
    raise NotPlainDataError(f"arrays of {dtype} are not plain data")


@functools.cache
def _decode_dtype(name: str) -> np.dtype:
    if name not in SUPPORTED.names:
        raise ValueError("unknown dtype")
    return dtype_named(name)


def _decode_objects(fields: list[Any]) -> np.ndarray:
    shape, items = fields
    array = np.fromiter(items, OBJECT, len(items)).reshape(shape)
    array.flags.writeable = False
    return array


def _encode_size(size: Symbolic) -> dict[str, Any]:
    """Encode a size as its terms, which refer to a table of atoms, since those may be shared."""
    numbers = {atom: number for number, atom in enumerate(dim.atoms_in_order([size]))}

    def terms(part: Size) -> list[list[int]]:
        return [[factor, *map(numbers.__getitem__, m)] for m, factor in dim.terms_of(part).items()]

    atoms = [
        [atom.kind, atom.text, *(None if math.isinf(end) else int(end) for end in atom.bounds)]
        if atom.kind == "symbol"
        else [atom.kind, *map(terms, atom.operands)]
        for atom in numbers
    ]
    return {"symbol": atoms[0][1:]} if dim.symbol_name(size) else {"size": [atoms, terms(size)]}


def _decode_symbol(fields: list[Any]) -> Symbolic:
    name, low, high = fields
    return dim.symbol(name, (low, math.inf if high is None else high))


def _decode_size(fields: list[Any]) -> Size:
    encoded_atoms, encoded_terms = fields
    atoms: list[Size] = []

    def total(terms: list[list[int]]) -> Size:
        return dim.total(dim.product([first, *(atoms[n] for n in rest)]) for first, *rest in terms)

    for kind, *rest in encoded_atoms:
        atoms.append(
            _decode_symbol(rest) if kind == "symbol" else dim.FUNCTIONS[kind](*map(total, rest))
        )
    return total(encoded_terms)


_BASIC_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "dict": lambda fields: dict(zip(*fields, strict=True)),
    "dtype": _decode_dtype,
    "objects": _decode_objects,
    "scalar": lambda array: array[()],
}
_RECORD_DECODERS: dict[str, Callable[[Any], Any]] = {
    "struct": lambda fields: np.dtype(list(map(tuple, fields))),
    "symbol": _decode_symbol,
    "size": _decode_size,
    "error": lambda fields: getattr(errors, fields[0])(fields[1]),
    **{
        name: functools.partial(lambda record, fields: record(*fields), record)
        for name, record in _RECORDS.items()
    },
}
