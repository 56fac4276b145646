"""The domain `ai.onnx.ml`: classical models, and the preparation of their features."""

from emery.ops.ml import features, linear, maps, trees  # noqa: F401  (importing fills the table)
