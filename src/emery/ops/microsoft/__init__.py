"""The domain `com.microsoft`: what onnxruntime's optimizer and quantizer write into models."""

from emery.ops.microsoft import attention, block_quantized, fused, quantized, tokenizer  # noqa: F401  (importing fills the table)
