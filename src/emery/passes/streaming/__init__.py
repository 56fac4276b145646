"""From the graph of a whole signal to that of one chunk, which keeps only the history it needs."""

from emery.passes.streaming.chunked import StreamingGraph, to_streaming_graph

__all__ = ["StreamingGraph", "to_streaming_graph"]
