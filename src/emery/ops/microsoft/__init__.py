"""The domain `com.microsoft`: what onnxruntime's optimiser and quantiser write into models."""

from emery.ops.microsoft import (  # noqa: F401  (importing fills the table)
    attention,
    blocks,
    fused,
    quantized,
    tokenizer,
)
