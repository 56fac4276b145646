"""Mutation fuzzing of user input, which must then either work or raise an `emery.Error`.

`python -m tests.formats.fuzzing --help` shows how to repeat one seed.
"""
