"""Lowerings, which turn each operator into views and kernels. One without any runs in NumPy."""

import functools
import importlib

from emery.backends.cpu.lowering import registry
from emery.backends.cpu.lowering.families import FAMILIES
from emery.backends.cpu.lowering.registry import Lowering
from emery.base.locks import import_lock
from emery.ir.graph import Node

# The operators that have a lowering, each with the module that registers it.
LOWERED = {name: family for family, names in FAMILIES.items() for name in names.split()}

__all__ = ["LOWERED", "Lowering", "lowering_of"]


def lowering_of(node: Node) -> Lowering | None:
    """The lowering that applies to a node, or None if the node must run in NumPy."""
    if family := LOWERED.get(node.op.name):
        _import(family)
    return registry.applicable(node)


@functools.cache
def _import(family: str) -> None:
    """Import a family on first use, since most models need few of the kernel generators."""
    with import_lock:
        importlib.import_module(f"{__name__}.{family}")
