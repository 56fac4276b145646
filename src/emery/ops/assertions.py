"""Internal operators that only check, for decompositions and passes that must reject bad data.

Like a write in place, a check runs even if its result is unused.
"""

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import BOOL, I64
from emery.base.errors import DimensionMismatchError, ExecutionError
from emery.base.guards import Relation, Requirement
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.operator import Trait
from emery.ops.registry import operator

_CHECK = Trait.INTERNAL | Trait.SIDE_EFFECT


@operator("CheckRange", lambda _, x, limits, *, message: x.type, _CHECK)
def _check_range(x: ndarray, limits: ndarray, *, message: str) -> ndarray:
    """Return the integers `x`, which must be from `limits[0]` to `limits[1]`, inclusive.

    The message may have a `{}` for the first integer that is not, and another for `limits[2]`.
    """
    low, high, shown = limits.tolist()
    if (outside := x[(x < low) | (x > high)]).size:
        raise ExecutionError(message.format(outside[0], shown))
    return x


def check_range(
    build: GraphBuilder, x: Value, low: Size, high: Size, message: str, shown: Size = 0
) -> Value:
    """Return the integers `x` as i64, once they are checked. See the operator CheckRange."""
    x = build.cast(x, I64)
    if x.sizes and all(dim.always_at_most(low, n) and dim.always_at_most(n, high) for n in x.sizes):
        return x
    return build.op("CheckRange", x, [low, high, shown], message=message)


@operator("Require", lambda *_, **__: TensorType(BOOL, ()), _CHECK)
def _require(sizes: ndarray, *, relation: str, subject: str) -> ndarray:
    """Check a requirement on two sizes that the binder does not know of. The result is unused."""
    left, right = sizes.tolist()
    requirement = Requirement(Relation[relation], left, right, subject)
    if not requirement.static_truth():
        raise DimensionMismatchError("".join(map(str, requirement.message({}))))
    return np.array(True)
