"""Classes of Arrow's types."""

import pyarrow as pa

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def is_number(type_: pa.DataType) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(is_kind(type_) for is_kind in kinds)


def is_binary(type_: pa.DataType) -> bool:
    sized_types = pa.binary(), pa.large_binary(), pa.binary_view()
    return type_ in sized_types or pa.types.is_fixed_size_binary(type_)
