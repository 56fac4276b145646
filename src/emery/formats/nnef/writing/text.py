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
from emery.ops.checks import static

_KEYWORDS = (
    "version extension graph fragment tensor integer scalar logical string true false for in if "
    "else yield length_of shape_of range_of inf nan"
)
_LONGEST_NAME = 80
_MAX_RANK, _MAX_BYTES = 8, 2**32 - 1


def element_name(dtype: np.dtype) -> str:
    if dtype == BOOL or dtype in INTEGERS:
        return "logical" if dtype == BOOL else "integer"
    if dtype == F32 or dtype in HALF_FLOATS:
        return "scalar"
    raise UnsupportedOperatorError(f"on {short_name(dtype)}")


class Text:
    """Every name is an identifier made here, so no text of a model's can become syntax."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.variables: dict[str, np.ndarray] = {}
        self.names: dict[Value, nnef.Identifier] = {}
        # Names differ in more than case, since they are files' too.
        self._counts = dict.fromkeys(_KEYWORDS.split(), 0)

    def new_name(self, wanted: str) -> nnef.Identifier:
        stem = re.sub(r"\W", "_", wanted, flags=re.ASCII)[-_LONGEST_NAME:]
        name = stem = stem if stem.isidentifier() else f"t{stem}"
        while name.lower() in self._counts:
            self._counts[stem.lower()] += 1
            name = f"{stem}_{self._counts[stem.lower()]}"
        self._counts[name.lower()] = 0
        return nnef.Identifier(name)

    def call(
        self, operator: str, *inputs: Any, element: str | None = None, **attributes: Any
    ) -> nnef.Identifier:
        return self.assign(
            self.new_name(operator), operator, *inputs, element=element, **attributes
        )

    def assign(
        self,
        name: nnef.Identifier,
        operator: str,
        *inputs: Any,
        element: str | None = None,
        **attributes: Any,
    ) -> nnef.Identifier:
        self.lines.append(
            f"    {nnef.format_invocation(operator, attributes, inputs, [name], element)};"
        )
        return name

    def tensor(self, value: Value, shape: Sequence[Size] | None = None) -> nnef.Identifier:
        """The name of `value`, or of its elements in another `shape`."""
        if shape is not None and tuple(shape) != value.shape:
            if value.array is not None:
                return self._variable(value.name, value.array.reshape(tuple(map(static, shape))))
            return self.reshaped(self.tensor(value), value.rank, shape)
        if value not in self.names:
            assert value.array is not None
            self.names[value] = self._variable(value.name, value.array)
        return self.names[value]

    def reshaped(
        self, name: str, rank: int, shape: Sequence[Size], target: str = ""
    ) -> nnef.Identifier:
        """It also stands for `copy`, which tract lacks, as it does a `reshape` to no axes."""
        target = target or self.new_name("reshaped")
        if shape:
            return self.assign(target, "reshape", name, shape=list(shape))
        return self.assign(target, "squeeze", name, axes=list(range(rank)))

    def of_rank(self, value: Value, rank: int) -> nnef.Identifier:
        """NNEF would add the missing axes at the end."""
        return self.tensor(value, (1,) * (rank - value.rank) + value.shape)

    def _variable(self, wanted: str, array: np.ndarray) -> nnef.Identifier:
        element, name = element_name(array.dtype), self.new_name(wanted)
        array = array.astype({"scalar": F32, "integer": I64, "logical": BOOL}[element], copy=False)
        if array.ndim > _MAX_RANK or array.nbytes > _MAX_BYTES or not array.size:
            raise UnsupportedOperatorError(
                f"with a constant that is empty, or over {_MAX_RANK} axes or 4 GB"
            )
        self.variables[name] = array
        return self.assign(
            name, "variable", element=element, shape=list(array.shape), label=str(name)
        )
