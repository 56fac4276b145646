"""Small models of one operator or a few, which the table `operators` times against onnxruntime.

Each module here has `CASES`, which maps a label to a function that builds a model and its feeds.
"""
