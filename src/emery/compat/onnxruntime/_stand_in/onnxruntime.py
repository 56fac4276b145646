"""A shim that replaces itself with Emery's onnxruntime package when it is imported."""

from emery.compat.onnxruntime import install

install()
