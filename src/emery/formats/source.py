"""The interface of every front end: a model's inputs and outputs, and its conversion to the IR."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from emery.base.errors import unknown_name_error
from emery.base.guards import ShapeGuards
from emery.base.types import Boxed, Type
from emery.formats.files import MappedFiles
from emery.ir.graph import Graph

_DEFAULT_SIGNATURE = "serving_default"


class Declaration(NamedTuple):
    """The type of an input or output as its file declares it.

    An axis is a number or a symbol's name. None means an unknown dtype, rank or axis.
    """

    dtype: np.dtype | None
    axes: tuple[int | str | None, ...] | None
    boxed: Boxed | None = None  # The type of a value that is not a tensor.


class Source(Protocol):
    """A parsed model, from which IR graphs are built on demand."""

    files: MappedFiles
    inputs: dict[str, Declaration]
    optional_inputs: dict[str, Declaration]  # These have a default, which a feed overrides.
    outputs: list[str]
    declared_outputs: dict[str, Declaration]  # For outputs whose types cannot be inferred.
    metadata: dict[str, str]
    aliases: dict[str, str]  # Alternative names of inputs and outputs, such as "x:0" for "x".

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        """Return the inputs, optional ones included, that `outputs` depend on."""

    def read_all_files(self) -> None:
        """Read each other file that any outputs could need, and ignore those that fail."""

    def build(
        self, inputs: Mapping[str, Type], outputs: Sequence[str], guards: ShapeGuards | None = None
    ) -> Graph:
        """Convert the part of the model that computes `outputs`, given the inputs' types."""


def choose_signature(requested: str | None, keys: Sequence[str]) -> str:
    """Return the requested SignatureDef key, or else `serving_default`, or else the first."""
    if requested is None:
        return _DEFAULT_SIGNATURE if _DEFAULT_SIGNATURE in keys else keys[0]
    if requested not in keys:
        raise unknown_name_error("signature", requested, filter(None, keys))
    return requested
