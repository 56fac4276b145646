"""The lines of graph.nnef, and the tensors that they name."""

import re
from collections.abc import Sequence
from typing import Any

import nnef
import numpy as np

from emery.base.dim import Size
from emery.base.dtypes import BOOL, F32, HALF_FLOATS, I64, INTEGERS, short_name
from emery.base.errors import UnsupportedOperatorError
from emery.ir.graph import Value
from emery.ops.checks import require_static

_KEYWORDS = (
    "version extension graph fragment tensor integer scalar logical string true false for in if "
    "else yield length_of shape_of range_of inf nan"
)
_MAX_NAME_LENGTH = 80
_MAX_RANK, _MAX_BYTES = 8, 2**32 - 1  # What the header of a tensor file can describe.


def nnef_type_name(dtype: np.dtype) -> str:
    """Return NNEF's name for a dtype, or raise if it has none."""
    if dtype == BOOL or dtype in INTEGERS:
        return "logical" if dtype == BOOL else "integer"
    if dtype == F32 or dtype in HALF_FLOATS:
        return "scalar"
    raise UnsupportedOperatorError(f"on {short_name(dtype)}")


class GraphText:
    """The body of the graph that is being written, and its variables.

    Every identifier is generated here, so that no name in a model can inject syntax.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.variables: dict[str, np.ndarray] = {}
        self.names: dict[Value, nnef.Identifier] = {}
        # Identifiers must differ in more than case, since they are also file names.
        self._counts = dict.fromkeys(_KEYWORDS.split(), 0)

    def new_name(self, hint: str) -> nnef.Identifier:
        """Return a valid, unused identifier that resembles `hint`."""
        stem = re.sub(r"\W", "_", hint, flags=re.ASCII)[-_MAX_NAME_LENGTH:]
        name = stem = stem if stem.isidentifier() else f"t{stem}"
        while name.lower() in self._counts:
            self._counts[stem.lower()] += 1
            name = f"{stem}_{self._counts[stem.lower()]}"
        self._counts[name.lower()] = 0
        return nnef.Identifier(name)

    def call(
        self, operator: str, *inputs: Any, type_name: str | None = None, **attributes: Any
    ) -> nnef.Identifier:
        """Write an invocation, and return the new identifier of its result."""
        return self.assign(
            self.new_name(operator), operator, *inputs, type_name=type_name, **attributes
        )

    def assign(
        self,
        name: nnef.Identifier,
        operator: str,
        *inputs: Any,
        type_name: str | None = None,
        **attributes: Any,
    ) -> nnef.Identifier:
        """Write an invocation whose result is `name`."""
        self.lines.append(
            f"    {nnef.format_invocation(operator, attributes, inputs, [name], type_name)};"
        )
        return name

    def tensor(self, value: Value, shape: Sequence[Size] | None = None) -> nnef.Identifier:
        """Return the identifier of `value`, reshaped to `shape` if that is given."""
        if shape is not None and tuple(shape) != value.shape:
            if value.array is not None:
                return self._variable(
                    value.name, value.array.reshape(tuple(map(require_static, shape)))
                )
            return self.reshape(self.tensor(value), value.rank, shape)
        if value not in self.names:
            assert value.array is not None
            self.names[value] = self._variable(value.name, value.array)
        return self.names[value]

    def reshape(
        self, name: str, rank: int, shape: Sequence[Size], target: str = ""
    ) -> nnef.Identifier:
        """Write a reshape, or a squeeze for a scalar, since tract cannot reshape to rank 0.

        It also stands in for `copy`, which tract lacks.
        """
        target = target or self.new_name("reshaped")
        if shape:
            return self.assign(target, "reshape", name, shape=list(shape))
        return self.assign(target, "squeeze", name, axes=list(range(rank)))

    def tensor_with_rank(self, value: Value, rank: int) -> nnef.Identifier:
        """Return `value` with leading axes of size 1 up to `rank`. NNEF would add trailing ones."""
        return self.tensor(value, (1,) * (rank - value.rank) + value.shape)

    def _variable(self, hint: str, array: np.ndarray) -> nnef.Identifier:
        type_name, name = nnef_type_name(array.dtype), self.new_name(hint)
        array = array.astype(
            {"scalar": F32, "integer": I64, "logical": BOOL}[type_name], copy=False
        )
        if array.ndim > _MAX_RANK or array.nbytes > _MAX_BYTES or not array.size:
            raise UnsupportedOperatorError(
                f"with a constant that is empty, or over {_MAX_RANK} axes or 4 GB"
            )
        self.variables[name] = array
        return self.assign(
            name, "variable", type_name=type_name, shape=list(array.shape), label=str(name)
        )
