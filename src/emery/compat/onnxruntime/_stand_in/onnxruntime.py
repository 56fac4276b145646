"""Importing this puts Emery's package in its place."""

from emery.compat.onnxruntime import install

install()
