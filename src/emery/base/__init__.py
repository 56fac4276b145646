"""The lowest layer: errors, dtypes, symbolic sizes, shape guards and the host's resources."""
