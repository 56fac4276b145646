"""Lists of tensors, which loops read and fill. A TensorArray's list travels as its `flow`."""

from dataclasses import replace
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dtypes import I32
from emery.formats.tensorflow.graphs import Node
from emery.formats.tensorflow.items import Handle, TensorList
from emery.formats.tensorflow.operators.registry import converts
from emery.ir.builder import GraphBuilder
from emery.ops.terms import Term


def _whole_shape(shape: Term) -> tuple[dim.Size, ...] | None:
    listed = shape.value.sizes if shape.value.rank else None
    return None if listed is None or -1 in listed else tuple(listed)


def _stacked(items: TensorList, shape: Term) -> Term:
    stated = _whole_shape(shape) if items.item_shape is None else items.item_shape
    return replace(items, item_shape=stated).stacked(shape.build)


def _with_item(items: TensorList, index: Term, item: Term) -> TensorList:
    return items.written(index.reshape(1).value, item.op("Unsqueeze", [0]).value)


@converts("TensorListReserve")
def _reserve(shape: Term, length: Term, *, element_dtype: np.dtype) -> TensorList:
    return TensorList(length.value, element_dtype, _whole_shape(shape))


@converts("TensorListFromTensor")
def _from_tensor(rows: Term, _: Term) -> TensorList:
    return TensorList.of(rows.build, rows.value)


@converts("TensorListStack")
def _stack(items: TensorList, shape: Term) -> Term:
    return _stacked(items, shape)


@converts("TensorListGetItem", "TensorListGather")
def _get(items: TensorList, index: Term, shape: Term) -> Term:
    return _stacked(items, shape).op("Gather", index)


@converts("TensorListSetItem")
def _set(
    items: TensorList, index: Term, item: Term, *, resize_if_index_out_of_bounds: bool = False
) -> TensorList:
    return _with_item(
        replace(items, grows=items.grows or resize_if_index_out_of_bounds), index, item
    )


@converts("TensorListLength")
def _length(items: TensorList, *, build: GraphBuilder) -> Term:
    length = (
        build.size(items.stacked(build).shape[0]) if items.grows and items.writes else items.length
    )
    return Term(build, length).cast(I32)


@converts("TensorArrayV3", outputs="handle flow")
def _array(
    length: Term,
    *,
    node: Node,
    dtype: np.dtype,
    element_shape: Any = None,
    dynamic_size: bool = False,
) -> list[Handle | TensorList]:
    shape = None if element_shape is None or None in element_shape else element_shape
    return [Handle(node.name), TensorList(length.value, dtype, shape, grows=dynamic_size)]


@converts("TensorArrayWriteV3")
def _write(_: Handle, index: Term, item: Term, items: TensorList) -> TensorList:
    return _with_item(items, index, item)


@converts("TensorArrayScatterV3")
def _scatter(_: Handle, indices: Term, rows: Term, items: TensorList) -> TensorList:
    """It is made whole at once, since a loop is about to read it."""
    whole = items.written(indices.value, rows.value).stacked(rows.build)
    return TensorList.of(rows.build, whole.value, items.grows)


@converts("TensorArrayReadV3", "TensorArrayGatherV3")
def _read(_: Handle, index: Term, items: TensorList) -> Term:
    return items.stacked(index.build).op("Gather", index)


@converts("TensorArraySizeV3")
def _size(_: Handle, items: TensorList, *, build: GraphBuilder) -> Term:
    return _length(items, build=build)
