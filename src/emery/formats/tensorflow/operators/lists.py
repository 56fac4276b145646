"""TensorList and TensorArray ops. A TensorArray's contents are passed as its `flow` value."""

from dataclasses import replace
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dtypes import I32
from emery.formats.tensorflow.graphs import TfNode
from emery.formats.tensorflow.operators.registry import converts
from emery.formats.tensorflow.values import ResourceHandle, TensorList
from emery.ir.builder import GraphBuilder
from emery.ops.terms import Term


def _fully_defined_shape(shape: Term) -> tuple[dim.Size, ...] | None:
    sizes = shape.value.sizes if shape.value.rank else None
    return None if sizes is None or -1 in sizes else tuple(sizes)


def _stack_with_shape(tensor_list: TensorList, shape: Term) -> Term:
    """Stack a list. `shape` is the element shape to use if the list does not know its own."""
    element_shape = (
        _fully_defined_shape(shape)
        if tensor_list.element_shape is None
        else tensor_list.element_shape
    )
    return replace(tensor_list, element_shape=element_shape).stack(shape.build)


def _set_element(tensor_list: TensorList, index: Term, element: Term) -> TensorList:
    return tensor_list.with_write(index.reshape(1).value, element.op("Unsqueeze", [0]).value)


@converts("TensorListReserve")
def _reserve(shape: Term, length: Term, *, element_dtype: np.dtype) -> TensorList:
    return TensorList(length.value, element_dtype, _fully_defined_shape(shape))


@converts("TensorListFromTensor")
def _from_tensor(rows: Term, _: Term) -> TensorList:
    return TensorList.from_tensor(rows.build, rows.value)


@converts("TensorListStack")
def _stack(tensor_list: TensorList, shape: Term) -> Term:
    return _stack_with_shape(tensor_list, shape)


@converts("TensorListGetItem", "TensorListGather")
def _get(tensor_list: TensorList, index: Term, shape: Term) -> Term:
    return _stack_with_shape(tensor_list, shape).op("Gather", index)


@converts("TensorListSetItem")
def _set(
    tensor_list: TensorList,
    index: Term,
    element: Term,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> TensorList:
    return _set_element(
        replace(tensor_list, is_dynamic=tensor_list.is_dynamic or resize_if_index_out_of_bounds),
        index,
        element,
    )


@converts("TensorListLength")
def _length(tensor_list: TensorList, *, build: GraphBuilder) -> Term:
    length = (
        build.size(tensor_list.stack(build).shape[0])
        if tensor_list.is_dynamic and tensor_list.writes
        else tensor_list.length
    )
    return Term(build, length).cast(I32)


@converts("TensorArrayV3", outputs="handle flow")
def _tensor_array(
    length: Term,
    *,
    node: TfNode,
    dtype: np.dtype,
    element_shape: Any = None,
    dynamic_size: bool = False,
) -> list[ResourceHandle | TensorList]:
    shape = None if element_shape is None or None in element_shape else element_shape
    return [
        ResourceHandle(node.name),
        TensorList(length.value, dtype, shape, is_dynamic=dynamic_size),
    ]


@converts("TensorArrayWriteV3")
def _write(_: ResourceHandle, index: Term, element: Term, tensor_list: TensorList) -> TensorList:
    return _set_element(tensor_list, index, element)


@converts("TensorArrayScatterV3")
def _scatter(_: ResourceHandle, indices: Term, rows: Term, tensor_list: TensorList) -> TensorList:
    """Apply the writes at once, since a loop is about to read the array."""
    stacked = tensor_list.with_write(indices.value, rows.value).stack(rows.build)
    return TensorList.from_tensor(rows.build, stacked.value, tensor_list.is_dynamic)


@converts("TensorArrayReadV3", "TensorArrayGatherV3")
def _read(_: ResourceHandle, index: Term, tensor_list: TensorList) -> Term:
    return tensor_list.stack(index.build).op("Gather", index)


@converts("TensorArraySizeV3")
def _size(_: ResourceHandle, tensor_list: TensorList, *, build: GraphBuilder) -> Term:
    return _length(tensor_list, build=build)
