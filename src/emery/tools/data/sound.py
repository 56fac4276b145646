"""Read a recording for one of a model's inputs."""

import io
from collections.abc import Sequence

import numpy as np
import soundfile

from emery.base.dtypes import F32, FLOATS, short_name
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, Error
from emery.formats.unpacking import UnpackBudget

_MAX_CHANNELS = 8


def read_sound(
    contents: bytes, name: str, dtype: np.dtype, axes: Sequence[int | None] | None
) -> np.ndarray:
    """Decode an audio file into an array for one input, without resampling.

    Time is the last axis that is dynamic or too long to hold channels. The channels are averaged,
    unless another axis has exactly their count.
    """
    if dtype not in FLOATS and short_name(dtype) != "i16":
        raise DtypeMismatchError(f"input {name!r} is {short_name(dtype)}, and takes no sound")
    try:
        with soundfile.SoundFile(io.BytesIO(contents)) as file:
            UnpackBudget("the recording", len(contents)).add(
                file.frames * file.channels * F32.itemsize
            )
            samples = file.read(file.frames, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise Error(f"it is not a recording: {error.error_string}") from None
    axes = [None, None] if axes is None else axes
    long_axes = [axis for axis, size in enumerate(axes) if size is None or size > _MAX_CHANNELS]
    if not long_axes:
        raise DimensionMismatchError(f"input {name!r} has no axis that is long enough for sound")
    shape, time_axis = [size or 1 for size in axes], long_axes[-1]
    shape[time_axis] = 1
    if (channels := int(np.prod(shape))) not in (1, samples.shape[1]):
        raise DimensionMismatchError(
            f"input {name!r} takes {channels} channels, but the file has {samples.shape[1]}"
        )
    samples = samples.mean(axis=1) if channels == 1 else samples
    if dtype not in FLOATS:
        samples = (samples * 2**15).round().clip(-(2**15), 2**15 - 1)
    del shape[time_axis]
    return np.moveaxis(samples.reshape(len(samples), *shape), 0, time_axis).astype(dtype)
