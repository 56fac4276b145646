"""The operator definitions, one module per family. `OPERATORS` maps ONNX names to them.

Operators of other domains have a prefix, as in `ml:Scaler` and `microsoft:Gelu`. The families below
are always loaded; `registry` imports the rarer ones on demand.
"""

from emery.ops import (  # noqa: F401  (importing a family registers its operators)
    activation,
    arithmetic,
    bitwise,
    cast,
    containers,
    control_flow,
    conv_pool,
    conv_transpose,
    depth_space,
    einsum,
    in_place,
    indexing,
    linalg,
    logic,
    low_precision,
    masks,
    movement,
    normalization,
    quantization,
    random,
    recurrent,
    reduction,
    resize,
    scatter,
    shapes,
    sorting,
    variables,
)
from emery.ops.registry import OPERATORS, custom_name

__all__ = ["OPERATORS", "custom_name"]
