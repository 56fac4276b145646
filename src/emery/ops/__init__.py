"""One definition per operator, by family. `OPERATORS` holds them all, by their ONNX names.

Those of other domains have a prefix, as in `ml:Scaler` and `microsoft:Gelu`.
"""

from emery.ops import (  # noqa: F401  (importing a family fills the table)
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
    images,
    in_place,
    indexing,
    linear,
    linear_attention,
    logic,
    low_precision,
    masks,
    microsoft,
    ml,
    movement,
    normalization,
    ordering,
    quantization,
    random,
    recurrent,
    reduction,
    resize,
    sampling,
    scatter,
    shapes,
    signal,
    spatial,
    text,
    training,
    variables,
)
from emery.ops.registry import OPERATORS, custom_name

__all__ = ["OPERATORS", "custom_name"]
