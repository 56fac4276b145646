"""The `com.microsoft` domain: the contrib operators of onnxruntime's optimizer and quantizer."""
