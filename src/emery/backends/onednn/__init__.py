"""The oneDNN backend: a pass that turns each partition that oneDNN supports into one node."""

from emery.backends.onednn.partitions import offload_to_onednn

__all__ = ["offload_to_onednn"]
