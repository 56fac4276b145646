"""The operator definitions, one module per family. `OPERATORS` maps ONNX names to them.

Operators of other domains have a prefix, as in `ml:Scaler` and `microsoft:Gelu`.
"""

from emery.ops import (  # noqa: F401  (importing a family registers its operators)
    activation,
    arithmetic,
    attention,
    bitwise,
    cast,
    containers,
    control,
    conv_transpose,
    depth_space,
    detection,
    einsum,
    gguf,
    gradient,
    grid_sampling,
    image_decoder,
    in_place,
    indexing,
    linalg,
    linear_attention,
    logic,
    low_precision,
    masks,
    microsoft,
    ml,
    movement,
    normalization,
    quantization,
    random,
    recurrent,
    reduction,
    resize,
    scatter,
    shapes,
    signal,
    sorting,
    spatial,
    text,
    training,
    variables,
)
from emery.ops.registry import OPERATORS, custom_name

__all__ = ["OPERATORS", "custom_name"]
