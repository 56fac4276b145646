"""Bindings to the Graph API of the oneDNN library, from version 3.2 on. See docs/onednn.md."""

from emery.onednn._enums import Layout, OpKind, Policy, Property
from emery.onednn._execution import Engine, Stream, Tensor
from emery.onednn._graph import Graph
from emery.onednn._library import StatusError, version
from emery.onednn._logical_tensor import LogicalTensor
from emery.onednn._op import Op
from emery.onednn._partition import CompiledPartition, Partition

__all__ = [
    "CompiledPartition",
    "Engine",
    "Graph",
    "Layout",
    "LogicalTensor",
    "Op",
    "OpKind",
    "Partition",
    "Policy",
    "Property",
    "StatusError",
    "Stream",
    "Tensor",
    "version",
]
