"""What every front end offers: a model's interface, and graphs built from it on demand."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from emery.base.errors import unknown_name
from emery.base.guards import ShapeGuards
from emery.formats.files import MappedFiles
from emery.ir.graph import Graph
from emery.ir.types import Boxed, Type

_USUAL_SIGNATURE = "serving_default"


class Declaration(NamedTuple):
    """A value as its file states it. An axis is a size, a name or None. None is unknown."""

    dtype: np.dtype | None
    axes: tuple[int | str | None, ...] | None
    boxed: Boxed | None = None  # For what is not a tensor.


class Source(Protocol):
    files: MappedFiles
    inputs: dict[str, Declaration]
    optional_inputs: dict[str, Declaration]  # They have a stored value, which a feed overrides.
    outputs: list[str]
    declared_outputs: dict[str, Declaration]  # To describe those whose types cannot be inferred.
    metadata: dict[str, str]
    aliases: dict[str, str]  # Other spellings of the inputs' and outputs' names.

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        """The inputs, optional ones included, that `outputs` depend on."""

    def build(
        self, inputs: Mapping[str, Type], outputs: Sequence[str], guards: ShapeGuards | None = None
    ) -> Graph:
        """The part of the model that computes `outputs` from inputs of these types."""


def chosen_signature(wanted: str | None, keys: Sequence[str]) -> str:
    if wanted is None:
        return _USUAL_SIGNATURE if _USUAL_SIGNATURE in keys else keys[0]
    if wanted not in keys:
        raise unknown_name("signature", wanted, filter(None, keys))
    return wanted
