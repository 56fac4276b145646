"""The `com.microsoft` domain: the contrib operators of onnxruntime's optimizer and quantizer."""

from emery.ops.microsoft import attention, block_quantized, fused, quantized, tokenizer  # noqa: F401  (importing registers them)
