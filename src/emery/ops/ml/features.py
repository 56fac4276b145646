"""Feature preprocessing: scaling, imputation, selection and encoding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dim import product
from emery.base.dtypes import F32, FLOATS, I64, NUMBERS, OBJECT, STRINGS
from emery.base.errors import DtypeMismatchError, ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_choice, check_rank, common_dtype
from emery.ops.lookup import vocabulary_of
from emery.ops.registry import composite
from emery.ops.terms import Term

Floats = Sequence[float]
Ints = Sequence[int]
Strings = Sequence[str]


def as_samples(build: GraphBuilder, x: Value, dtype: np.dtype = F32) -> Term:
    """Cast and reshape `x` to [samples][features]. A vector is one sample."""
    common_dtype([x], NUMBERS)
    check_rank(x, 1, 2)
    return Term(build, x).cast(dtype).reshape(product(x.shape[:-1]), x.shape[-1])


def one_of_attributes(what: str, *choices: tuple[Any, np.dtype | None]) -> ndarray:
    """Return the one non-empty list among alternative attributes, each given as (items, dtype)."""
    given = [
        np.array(items, dtype).ravel()
        for items, dtype in choices
        if items is not None and len(items)
    ]
    if len(given) != 1:
        raise ModelError(f"its {what} must be given in exactly one attribute")
    return given[0]


def _per_feature(build: GraphBuilder, x: Value, numbers: Any, dtype: np.dtype) -> Value:
    """Make a constant of one number per feature, or of one for all, that broadcasts to `x`."""
    vector = build.constant(numbers[0] if len(numbers) == 1 else numbers, dtype)
    with build.requirements_for("ml:Scaler") as context:
        context.broadcast_to(vector.shape, x.shape, "the list of numbers")
    return vector


@composite("ml:Scaler")
def scaler(
    build: GraphBuilder, x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)
) -> Value:
    compute_dtype = x.dtype if common_dtype([x], NUMBERS) in FLOATS else F32
    offsets, scales = (
        _per_feature(build, x, numbers, compute_dtype) for numbers in (offset, scale)
    )
    return ((Term(build, x).cast(compute_dtype) - offsets) * scales).cast(F32).value


@composite("ml:Binarizer")
def binarizer(build: GraphBuilder, x: Value, *, threshold: float = 0.0) -> Value:
    compute_dtype = x.dtype if common_dtype([x], NUMBERS) in FLOATS else F32
    return (Term(build, x).cast(compute_dtype) > threshold).cast(x.dtype).value


@composite("ml:Imputer")
def imputer(
    build: GraphBuilder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    fills = one_of_attributes("values", (imputed_value_floats, F32), (imputed_value_int64s, I64))
    marker = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = Term(build, x).equals(marker) if marker == marker else Term(build, x).op("IsNaN")
    return is_missing.where(_per_feature(build, x, fills, x.dtype), x).value


@composite("ml:Normalizer")
def normalizer(build: GraphBuilder, x: Value, *, norm: str = "MAX") -> Value:
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    check_rank(x, 1, 2)
    rows = Term(build, x).cast(F32)
    norms = rows.op("ReduceMax" if norm == "MAX" else f"Reduce{norm}", [-1])
    return (rows / norms.equals(0).where(1, norms)).value


@composite("ml:ArrayFeatureExtractor")
def array_feature_extractor(build: GraphBuilder, x: Value, indices: Value) -> Value:
    check_rank(x, 1)
    rows = Term(build, x).reshape(1, *x.shape) if x.rank == 1 else Term(build, x)
    return rows.op("Gather", build.reshape(indices, [indices.size]), axis=-1).value


@composite("ml:FeatureVectorizer")
def feature_vectorizer(build: GraphBuilder, *xs: Value, inputdimensions: Ints) -> Value:
    parts = []
    for x, width in zip(xs, inputdimensions, strict=True):
        rows = as_samples(build, build.op("Flatten", x) if x.rank > 2 else x)
        parts.append(rows.op("Pad", [0, 0, 0, width - rows.shape[1]]).value)
    return build.op("Concat", *parts, axis=1)


@composite("ml:OneHotEncoder")
def one_hot_encoder(
    build: GraphBuilder,
    x: Value,
    *,
    cats_int64s: Ints = (),
    cats_strings: Strings = (),
    zeros: int = 1,
) -> Value:
    categories = one_of_attributes("categories", (cats_int64s, I64), (cats_strings, OBJECT))
    common_dtype([x], STRINGS if cats_strings else NUMBERS)
    vocabulary = vocabulary_of(categories.tolist())
    found = (
        Term(build, x)
        .cast(categories.dtype)
        .op("Lookup", vocabulary=vocabulary, must_find=not zeros)
    )
    return (
        found.op("Unsqueeze", [-1])
        .equals(build.constant(np.arange(len(categories))))
        .cast(F32)
        .value
    )


def _map_keys(build: GraphBuilder, x: Value, keys: ndarray, values: ndarray, default: Any) -> Value:
    """Map each element of `x` from `keys` to `values`, or to `default` if it is not a key."""
    if len(keys) != len(values):
        raise ModelError(f"it has {len(keys)} keys, but {len(values)} values")
    if x.dtype.hasobject != keys.dtype.hasobject:
        raise DtypeMismatchError(f"{x!r} is not of its keys' type")
    # Lookup gives -1 for a missing key, which selects the default at the end of the table.
    table = build.constant(np.append(values, np.array(default, values.dtype)))
    return build.op("Gather", table, build.op("Lookup", x, vocabulary=vocabulary_of(keys.tolist())))


@composite("ml:CategoryMapper")
def category_mapper(
    build: GraphBuilder,
    x: Value,
    *,
    cats_int64s: Ints,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    numbers, strings = np.array(cats_int64s, I64), np.array(cats_strings, OBJECT)
    if x.dtype.hasobject:
        return _map_keys(build, x, strings, numbers, default_int64)
    return _map_keys(build, x, numbers, strings, default_string)


@composite("ml:LabelEncoder")
def label_encoder(
    build: GraphBuilder,
    x: Value,
    *,
    classes_strings: Strings = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: ndarray | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: ndarray | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: ndarray | None = None,
) -> Value:
    if classes_strings:
        defaults: Any = {"default_int64": default_int64, "default_string": default_string}
        numbers = range(len(classes_strings))
        return category_mapper(
            build, x, cats_int64s=numbers, cats_strings=classes_strings, **defaults
        )
    dtypes = (F32, I64, OBJECT, None)
    keys = one_of_attributes(
        "keys", *zip((keys_floats, keys_int64s, keys_strings, keys_tensor), dtypes, strict=True)
    )
    given = (values_floats, values_int64s, values_strings, values_tensor)
    values = one_of_attributes("values", *zip(given, dtypes, strict=True))
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return _map_keys(build, x, keys, values, default if default_tensor is None else default_tensor)
