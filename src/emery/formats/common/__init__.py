"""Conversions that several front ends share. They follow TensorFlow's semantics."""
