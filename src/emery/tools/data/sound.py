"""Read a recording for one of a model's inputs."""

import io
from collections.abc import Sequence

import numpy as np
import soundfile

from emery.base.dtypes import F32, FLOATS, short_name
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, Error
from emery.formats.unpacking import Unpacking

_MOST_CHANNELS = 8


def read_sound(
    stored: bytes, name: str, dtype: np.dtype, axes: Sequence[int | None] | None
) -> np.ndarray:
    """At the file's own rate. Time is the last axis that is free or long.

    Channels are mixed, unless another axis has just their count.
    """
    if dtype not in FLOATS and short_name(dtype) != "i16":
        raise DtypeMismatchError(f"input {name!r} is {short_name(dtype)}, and takes no sound")
    try:
        with soundfile.SoundFile(io.BytesIO(stored)) as file:
            Unpacking("the recording", len(stored)).add(file.frames * file.channels * F32.itemsize)
            samples = file.read(file.frames, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise Error(f"it is not a recording: {error.error_string}") from None
    axes = [None, None] if axes is None else axes
    long = [at for at, size in enumerate(axes) if size is None or size > _MOST_CHANNELS]
    if not long:
        raise DimensionMismatchError(f"input {name!r} has no axis that is long enough for sound")
    shape, time = [size or 1 for size in axes], long[-1]
    shape[time] = 1
    if (channels := int(np.prod(shape))) not in (1, samples.shape[1]):
        raise DimensionMismatchError(
            f"input {name!r} takes {channels} channels, but the file has {samples.shape[1]}"
        )
    samples = samples.mean(axis=1) if channels == 1 else samples
    if dtype not in FLOATS:
        samples = (samples * 2**15).round().clip(-(2**15), 2**15 - 1)
    del shape[time]
    return np.moveaxis(samples.reshape(len(samples), *shape), 0, time).astype(dtype)
