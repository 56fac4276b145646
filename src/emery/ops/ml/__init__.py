"""The `ai.onnx.ml` domain: classical machine learning models and feature preprocessing."""
