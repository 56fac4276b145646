"""What optimum needs of onnxruntime's tools for transformers, where those are not installed."""
