"""A tensor's description, without its data."""

import ctypes
import math
import operator
from collections.abc import Iterable
from ctypes import byref, c_int, c_int64, c_size_t, c_uint8
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from emery.base.dtypes import U8
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, LimitError, ModelError
from emery.base.locks import cached_property
from emery.onednn._enums import DATA_TYPES, Layout, Property
from emery.onednn._library import call, check_available, query

MAX_NDIMS = 12
UNKNOWN_NDIMS = -1
UNKNOWN_DIM = -(2**63)
_MAX_ELEMENTS = 2**60  # With more, the size in bytes could overflow 64 bits.

Dims = c_int64 * MAX_NDIMS
Sizes = tuple[int | None, ...]


class LayoutUnion(ctypes.Union):
    """The `layout` member of `dnnl_graph_logical_tensor_t`."""

    _fields_ = (("strides", Dims), ("layout_id", c_size_t))


class LogicalTensorStruct(ctypes.Structure):
    """The C struct `dnnl_graph_logical_tensor_t`."""

    _fields_ = (
        ("id", c_size_t),
        ("ndims", c_int),
        ("dims", Dims),
        ("data_type", c_int),
        ("property", c_int),
        ("layout_type", c_int),
        ("layout", LayoutUnion),
    )


def validate_id(number: Any) -> c_size_t:
    """Return a user's id or index as a `size_t`."""
    if not isinstance(number, int | np.integer) or not 0 <= number < 2**64:
        raise ModelError(f"an id is a whole number that fits 64 bits, not {number!r}")
    return c_size_t(int(number))


def _type_code(dtype: DTypeLike | None) -> int:
    """oneDNN's code for a dtype, which is 0 for an unknown one."""
    if dtype is None:
        return 0
    try:
        described = np.dtype(dtype)
        check_available(described.name)
        return DATA_TYPES[described.name if described.isnative else ""]
    except (TypeError, KeyError):
        known = ", ".join(DATA_TYPES)
        raise DtypeMismatchError(f"oneDNN has no dtype {dtype!r}; it has {known}") from None


def _validate_rank(ndims: Any) -> int:
    if not isinstance(ndims, int | np.integer) or ndims < UNKNOWN_NDIMS:
        raise DimensionMismatchError(f"{ndims!r} is not a number of dimensions")
    if ndims > MAX_NDIMS:
        raise LimitError(f"a logical tensor has at most {MAX_NDIMS} dimensions, not {ndims}")
    return int(ndims)


def _validate_sizes(given: Iterable[int | None]) -> list[int]:
    """Convert a user's dims or strides to integers, with `UNKNOWN_DIM` for None and -1."""
    try:
        sizes = [UNKNOWN_DIM if size in (None, -1) else operator.index(size or 0) for size in given]
    except TypeError:
        raise DimensionMismatchError(f"{given!r} is not a list of whole numbers") from None
    if not all(size == UNKNOWN_DIM or 0 <= size < 2**63 for size in sizes):
        raise DimensionMismatchError(f"{sizes} has a size that is negative or beyond 64 bits")
    _validate_rank(len(sizes))
    return sizes


class LogicalTensor:
    """An immutable description of a tensor: its id, dtype, dims, layout and property.

    Make one with `create`, `new_with_dims` or `new_with_strides`. An unknown dtype, rank or size is
    None; -1 may also be given for a rank or size.
    """

    def __init__(self, struct: LogicalTensorStruct, is_settled: bool = False) -> None:
        # An opaque layout is valid only in a description that compilation chose.
        self._is_settled = is_settled
        self._struct = LogicalTensorStruct.from_buffer_copy(struct)

    @classmethod
    def create(
        cls,
        id: int,
        dtype: DTypeLike | None,
        ndims: int | None = None,
        layout: Layout | str = "undef",
        property: Property | str = "undef",
    ) -> Self:
        """Describe a tensor whose sizes are unknown."""
        rank = _validate_rank(UNKNOWN_NDIMS if ndims is None else ndims)
        return cls._init("", id, dtype, rank, Layout(layout).code, Property(property).code)

    @classmethod
    def new_with_dims(
        cls,
        id: int,
        dtype: DTypeLike | None,
        dims: Iterable[int | None],
        layout: Layout | str = "strided",
        property: Property | str = "undef",
    ) -> Self:
        """Describe a tensor by its dims. A strided one is contiguous, in row-major order."""
        sizes = _validate_sizes(dims)
        if math.prod(max(size, 1) for size in sizes) > _MAX_ELEMENTS:
            raise LimitError(f"the dims {sizes} have more bytes than oneDNN can count")
        codes = Layout(layout).code, Property(property).code
        return cls._init("_with_dims", id, dtype, len(sizes), Dims(*sizes), *codes)

    @classmethod
    def new_with_strides(
        cls,
        id: int,
        dtype: DTypeLike | None,
        dims: Iterable[int | None],
        strides: Iterable[int | None],
        property: Property | str = "undef",
    ) -> Self:
        """Describe a tensor by its dims and strides. Strides are in elements, not bytes."""
        sizes, stride_values = _validate_sizes(dims), _validate_sizes(strides)
        if len(sizes) != len(stride_values):
            raise DimensionMismatchError(
                f"{len(sizes)} dimensions cannot have {len(stride_values)} strides"
            )
        rest = len(sizes), Dims(*sizes), Dims(*stride_values), Property(property).code
        return cls._init("_with_strides", id, dtype, *rest)

    @classmethod
    def _init(cls, suffix: str, id: int, dtype: DTypeLike | None, *rest: Any) -> Self:
        struct = LogicalTensorStruct()
        arguments = byref(struct), validate_id(id), _type_code(dtype), *rest
        call(f"graph_logical_tensor_init{suffix}", *arguments)
        return cls(struct)

    def get_dims(self) -> Sizes | None:
        """The size of each axis, or None if the rank is unknown."""
        return self._read_sizes(self._struct.dims)

    def get_strides(self) -> Sizes | None:
        """The strides in elements, or None unless the layout is strided and the rank known."""
        return self._read_sizes(self._struct.layout.strides) if self.layout == "strided" else None

    def get_layout_id(self) -> int | None:
        """The id of an opaque layout, or None for any other."""
        return self._struct.layout.layout_id if self.layout == "opaque" else None

    def get_mem_size(self) -> int:
        """The size in bytes of a tensor of this description, which must be complete."""
        if self.layout == "opaque" and not self._is_settled:
            raise ModelError(f"{self}: an opaque layout must come from `query_logical_tensor`")
        if not self._is_complete():
            raise DimensionMismatchError(f"the size of {self} is not known yet")
        if self.layout == "strided":
            pairs: Any = zip(self.get_dims() or (), self.get_strides() or (), strict=True)
            if sum(size * stride for size, stride in pairs) > _MAX_ELEMENTS:
                raise LimitError(f"{self} has more bytes than oneDNN can count")
        return query("graph_logical_tensor_get_mem_size", c_size_t, byref(self._struct))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LogicalTensor):
            return NotImplemented
        pair = byref(self._struct), byref(other._struct)
        return bool(query("graph_logical_tensor_is_equal", c_uint8, *pair))

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"LogicalTensor({self.id}, {self.dtype}, {self.get_dims()}, {self.layout})"

    def _read_sizes(self, array: Any) -> Sizes | None:
        return (
            None
            if self.ndims is None
            else tuple(n if n >= 0 else None for n in array[: self.ndims])
        )

    def _is_complete(self) -> bool:
        dims = self.get_dims()
        if dims is None or self.dtype is None or self.layout not in ("strided", "opaque"):
            return False
        return None not in (*dims, *(self.get_strides() or ()))

    @cached_property
    def _array_layout(self) -> tuple[Any, Any, Any]:
        """The shape, dtype and strides in bytes of an array that can hold this tensor."""
        size = self.get_mem_size()
        if self.layout == "opaque":
            return (size,), U8, (1,)
        dtype: Any = self.dtype
        return self.get_dims(), dtype, tuple(dtype.itemsize * s for s in self.get_strides() or ())

    @property
    def id(self) -> int:
        """The number that identifies the tensor in its graph."""
        return self._struct.id

    @property
    def ndims(self) -> int | None:
        """The rank, or None if it is unknown."""
        return None if self._struct.ndims < 0 else self._struct.ndims

    @property
    def dtype(self) -> np.dtype | None:
        """The NumPy dtype, or None if it is unknown."""
        # NumPy knows ml_dtypes' types by name here, since whoever passed one had imported it.
        names = (name for name, code in DATA_TYPES.items() if code == self._struct.data_type)
        return next(map(np.dtype, names), None)

    @property
    def layout(self) -> Layout:
        """The kind of memory layout."""
        return Layout.from_code(self._struct.layout_type)

    # Last, since it hides the decorator of the same name.
    @property
    def property(self) -> Property:
        """Whether the data is constant or variable."""
        return Property.from_code(self._struct.property)


def validate_tensors(given: Iterable[LogicalTensor]) -> list[LogicalTensor]:
    """Return a user's logical tensors as a list."""
    tensors = list(given)
    for tensor in tensors:
        if not isinstance(tensor, LogicalTensor):
            raise ModelError(f"a LogicalTensor is needed, not {type(tensor).__name__}")
    return tensors
