"""The `ai.onnx.ml` domain: classical machine learning models and feature preprocessing."""

from emery.ops.ml import features, linear, maps, trees  # noqa: F401  (importing registers them)
