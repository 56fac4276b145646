"""From the graph of a whole signal to that of one chunk, which keeps only the history it needs."""

from emery.streaming.chunked import Chunked, for_chunks

__all__ = ["Chunked", "for_chunks"]
