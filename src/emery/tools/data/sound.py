"""Read a recording for one of a model's inputs."""

import io
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import soundfile

from emery.base.dtypes import F32, FLOATS, short_name
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, Error
from emery.base.locks import import_lock
from emery.formats.unpacking import UnpackBudget

_MAX_CHANNELS = 8
_ANY_AXES = None, None  # Batch and time, for an input of unknown rank.
_BLOCK_SAMPLES = 2**20
_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's count for a FLAC whose header has none.
_RIFF_HEADER_BYTES, _CHUNK_HEADER_BYTES = 12, 8
_MAX_HEADER_BYTES = 2**12  # A longer file is no empty recording.


class _SequentialSoundFile(soundfile.SoundFile):
    """soundfile seeks after each read, which fails at the end of a file of unknown length."""

    def seekable(self) -> bool:
        return False


def read_sound(
    contents: bytes,
    name: str,
    dtype: np.dtype,
    axes: Sequence[int | None] | None,
    rate: int | None = None,
) -> np.ndarray:
    """Decode an audio file into an array for one input, and resample it if `rate` is given.

    Time is the last axis that is dynamic or too long to hold channels. The channels are averaged,
    unless another axis has exactly their count. A long first axis is a batch, and gets one row.
    """
    long_axes = check_takes_sound(name, dtype, axes)
    # soundfile reads through callbacks, which would swallow the main thread's Ctrl-C.
    with ThreadPoolExecutor(1) as other_thread:
        samples, own_rate = other_thread.submit(_decode, _with_open_length(contents)).result()
    shape, time_axis = [size or 1 for size in axes or _ANY_AXES], long_axes[-1]
    shape[time_axis] = 1
    if long_axes[0] == 0:
        shape[0] = 1
    if (channels := math.prod(shape)) not in (1, samples.shape[1]):
        raise DimensionMismatchError(
            f"input {name!r} takes {channels} channels, but the file has {samples.shape[1]}"
        )
    samples = samples.mean(axis=1) if channels == 1 else samples
    if rate and rate != own_rate:
        with import_lock:
            import soxr
        UnpackBudget("the resampled recording").add(samples.nbytes * rate // own_rate)
        samples = soxr.resample(samples, own_rate, rate)
    if dtype not in FLOATS:
        samples = (samples * 2**15).round().clip(-(2**15), 2**15 - 1)
    del shape[time_axis]
    return np.moveaxis(samples.reshape(len(samples), *shape), 0, time_axis).astype(dtype)


def check_takes_sound(name: str, dtype: np.dtype, axes: Sequence[int | None] | None) -> list[int]:
    """Raise unless an input can take sound. Return its axes that are too long for channels."""
    if dtype not in FLOATS and short_name(dtype) != "i16":
        raise DtypeMismatchError(f"input {name!r} is {short_name(dtype)}, and takes no sound")
    sizes = _ANY_AXES if axes is None else axes
    long_axes = [axis for axis, size in enumerate(sizes) if size is None or size > _MAX_CHANNELS]
    if not long_axes:
        raise DimensionMismatchError(f"input {name!r} has no axis that is long enough for sound")
    return long_axes


def rate_of(path: str) -> int | None:
    """Return a recording's sample rate, or None if it cannot be read."""
    try:
        with open(path, "rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            return sound.samplerate
    except (OSError, soundfile.LibsndfileError):
        return None


def _decode(contents: bytes) -> tuple[np.ndarray, int]:
    """Return all samples as [time, channel], and their rate."""
    budget, blocks = UnpackBudget("the recording", len(contents)), []
    try:
        with _SequentialSoundFile(io.BytesIO(contents)) as file:
            is_counted = file.frames != _UNKNOWN_FRAMES
            budget.add(is_counted * file.frames * file.channels * F32.itemsize)
            frames = _BLOCK_SAMPLES // file.channels
            while len(block := file.read(frames, "float32", always_2d=True)):
                budget.add(0 if is_counted else block.nbytes)
                blocks.append(block)
    except soundfile.LibsndfileError as error:
        raise Error(f"it is not a recording that can be read: {error.error_string}") from None
    if not blocks:
        is_long = len(contents) > _MAX_HEADER_BYTES
        raise Error("its header gives no length" if is_long else "the recording has a length of 0")
    return np.concatenate(blocks), file.samplerate


def _with_open_length(contents: bytes) -> bytes:
    """Mark a WAV's data as running to the file's end, if its header has lengths of zero.

    A recorder that writes to a pipe, or is stopped short, cannot go back to fill them in.
    """
    if contents[:4] != b"RIFF" or contents[8:12] != b"WAVE":
        return contents
    is_complete = _length_at(contents, 4) + _CHUNK_HEADER_BYTES == len(contents)
    start = _RIFF_HEADER_BYTES
    while (end := start + _CHUNK_HEADER_BYTES) < len(contents):
        length = _length_at(contents, start + 4)
        if contents[start : start + 4] == b"data":
            # In a recording that is really empty, the next chunk follows at once.
            is_empty = is_complete and contents[end : end + 4].strip().isalnum()
            is_open = not length and not is_empty
            return contents[: end - 4] + b"\xff" * 4 + contents[end:] if is_open else contents
        start = end + length + length % 2
    return contents


def _length_at(contents: bytes, offset: int) -> int:
    return int.from_bytes(contents[offset : offset + 4], "little")
