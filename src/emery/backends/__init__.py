"""The backends, which decide how each node runs: in generated CPU kernels, or in oneDNN."""
