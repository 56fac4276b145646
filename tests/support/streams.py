"""Push a signal through a stream in chunks, and concatenate the results."""

import itertools

import numpy as np

from tests.support.executables import plan_of
from tests.support.net import assert_close


def time_axes(items, symbol="T"):
    """The time axis of each input or output that has one, by name."""
    return {
        item.name: axis
        for item in items
        for axis, size in enumerate(item.shape)
        if not isinstance(size, int) and symbol in size.symbols
    }


def chunks_of(model, feeds, lengths):
    """Yield the feeds of each push, cycling through `lengths` until the signal ends."""
    axes, start = time_axes(model.inputs), 0
    total = min(feeds[name].shape[axis] for name, axis in axes.items())
    for length in itertools.cycle(lengths):
        frames = np.arange(start, min(start + length, total))
        yield feeds | {name: feeds[name].take(frames, axis) for name, axis in axes.items()}
        if (start := start + length) >= total:
            return


def run_streamed(model, feeds, lengths, stream=None):
    """Stream the feeds in chunks of these lengths, and return the whole outputs."""
    stream = stream or model.stream("T")
    ports = plan_of(model, stream).outputs
    axes = {
        name: axis
        for name in stream._data.streamed_outputs
        for axis, size in enumerate(ports[name].shape)
        if "_frames" in str(size)
    }
    parts = [*map(stream.push, chunks_of(model, feeds, lengths)), stream.flush()]
    return {
        name: np.concatenate([part[name] for part in parts], axes[name]) if name in axes else last
        for name, last in parts[-1].items()
    }


def assert_streams(model, feeds, *chunkings, tolerance=1e-5, expected=None):
    """Assert that streaming with each list of chunk lengths gives the result of a whole run."""
    expected = expected or model.run(feeds)
    for lengths in chunkings or ([1], [0, 3, 1, 0, 7], [10**6]):
        results = run_streamed(model, feeds, lengths)
        assert list(results) == list(expected)
        assert_close(list(results.values()), list(expected.values()), tolerance)
