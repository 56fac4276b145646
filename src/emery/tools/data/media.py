"""Tell images from recordings, and read either for one of a model's inputs."""

from pathlib import PurePath
from types import ModuleType
from typing import Literal

import numpy as np

from emery.api.dims import TensorInfo
from emery.base.errors import Error
from emery.base.locks import cached_property, import_lock
from emery.tools.data import images

Kind = Literal["image", "sound"]

# Those that libsndfile cannot read are here too, so that such a file is an error, not passed over.
_SOUND_SUFFIXES = {
    *(".wav", ".wave", ".bwf", ".rf64", ".w64", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".mp2"),
    *(".aif", ".aiff", ".aifc", ".caf", ".au", ".snd", ".sph", ".nist", ".voc", ".ircam", ".sf"),
    *(".svx", ".8svx", ".avr", ".htk", ".paf", ".pvf", ".sds", ".wve", ".xi"),
    *(".m4a", ".aac", ".wma", ".amr"),
}
_MAX_SOUND_RANK = 3  # Batch, channel and time.


def media_kind(path: str) -> Kind | None:
    """Tell from a file's name whether it is an image or a recording."""
    suffix = PurePath(path).suffix.lower()
    return "image" if suffix in images.SUFFIXES else "sound" if suffix in _SOUND_SUFFIXES else None


class MediaReader:
    """Reads images and recordings for one input. `rate` is the sample rate to resample to.

    Attributes:
        axes: the input's static sizes, with None for a dynamic one; or None for an unknown rank.
    """

    def __init__(self, item: TensorInfo, image: images.ImageOptions, rate: int | None) -> None:
        self._item, self._image_options, self._rate = item, image, rate
        sizes = [size if isinstance(size, int) else None for size in item.shape or ()]
        self.axes = None if item.shape is None else sizes

    def check_takes(self, kind: Kind) -> None:
        """Raise if the input can take no file of a kind."""
        if kind == "image":
            _ = self._images
        else:
            _sound().check_takes_sound(self._item.name, self._item.dtype, self.axes)

    @cached_property
    def _images(self) -> images.ImageReader:
        item = self._item
        return images.ImageReader(item.name, item.dtype, self.axes, self._image_options)

    def read(self, contents: bytes, kind: Kind | None = None) -> np.ndarray:
        """Read a file's contents as an array of the input's rank. Without `kind`, try both."""
        if kind is None and len(self.axes or ()) <= _MAX_SOUND_RANK:
            return self._read_either(contents)
        return self._read_sound(contents) if kind == "sound" else self._images.read(contents)

    def _read_either(self, contents: bytes) -> np.ndarray:
        errors = []
        for read in (lambda: self._images.read(contents), lambda: self._read_sound(contents)):
            try:
                return read()
            except Error as error:
                errors.append(error)
        raise type(errors[0])("as an image, {}; as sound, {}".format(*errors))

    def _read_sound(self, contents: bytes) -> np.ndarray:
        item = self._item
        return _sound().read_sound(contents, item.name, item.dtype, self.axes, self._rate)


def _sound() -> ModuleType:
    with import_lock:  # It loads a library that most runs never need.
        from emery.tools.data import sound
    return sound
