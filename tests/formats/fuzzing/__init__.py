"""Damage what users bring. It must then work, or raise an `emery.Error`.

`python -m tests.formats.fuzzing --help` tells how to repeat one seed.
"""
