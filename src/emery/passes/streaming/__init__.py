"""Streaming (tract's "pulsing"): turn the graph of a whole signal into the graph of one chunk.

One symbol is the signal's length. Each tensor with a time axis becomes a `StreamedTensor`, which
holds only the frames that the current call computes. Its `FrameSchedule` says how many frames are
final for a given length of input, and the `FrameCounter` turns that into symbolic sizes, so chunks
may have any length. The graph is rebuilt node by node with a `StreamBuilder`, by a rule for each
operator. Frames that a later call needs (overlapping windows, or a branch that is ahead of another)
stay in history buffers, and recurrent state is carried from an output to an input. A last call, the
flush, adds the end padding and returns the remaining frames.
"""

from emery.passes.streaming.transform import StreamingGraph, to_streaming_graph

__all__ = ["StreamingGraph", "to_streaming_graph"]
