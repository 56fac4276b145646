"""One definition per operator, by family. `OPERATORS` holds them all, by their ONNX names.

Those of other domains have a prefix, as in `ml:Scaler` and `microsoft:Gelu`.
"""

from emery.ops import (  # noqa: F401  (importing a family fills the table)
    activation,
    arithmetic,
    attention,
    bitwise,
    blocks,
    containers,
    control,
    conversion,
    detection,
    einsum,
    gguf,
    gradient,
    images,
    indexing,
    linear,
    linear_attention,
    logic,
    masks,
    microsoft,
    mixed,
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
    state,
    tapes,
    text,
    training,
    transposed,
)
from emery.ops.table import OPERATORS, custom_name

__all__ = ["OPERATORS", "custom_name"]
