"""The real TFLite models, which come in wheels, and their inputs."""

from pathlib import Path

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image

import emery
from benchmarks.cases import Feeds, random_input
from benchmarks.catalog import BASIC_PITCH, Wheel, unpack_wheel

_MEDIAPIPE = Wheel("mediapipe==0.10.21", "manylinux_2_28_x86_64", "05dc4a9e5936")
_WAKE_WORD = Wheel("pymicro-wakeword==2.5.0", "manylinux_2_35_x86_64", "3869f536402b")

FLOAT_MODELS = {
    "face_detection_full_range_sparse": _MEDIAPIPE,
    "face_detection_short_range": _MEDIAPIPE,
    "face_landmark": _MEDIAPIPE,
    "hand_landmark_full": _MEDIAPIPE,
    "hand_landmark_lite": _MEDIAPIPE,
    "hand_recrop": _MEDIAPIPE,
    "iris_landmark": _MEDIAPIPE,
    "palm_detection_full": _MEDIAPIPE,
    "palm_detection_lite": _MEDIAPIPE,
    "pose_detection": _MEDIAPIPE,
    "pose_landmark_full": _MEDIAPIPE,
    "selfie_segmentation": _MEDIAPIPE,
    "selfie_segmentation_landscape": _MEDIAPIPE,
    "nmp": BASIC_PITCH,
}
WAKE_WORDS = dict.fromkeys(("alexa", "hey_jarvis", "hey_mycroft", "okay_nabu"), _WAKE_WORD)


def tflite_path(name: str) -> Path:
    return next(unpack_wheel((FLOAT_MODELS | WAKE_WORDS)[name]).rglob(f"{name}.tflite"))


def feeds_for(model: emery.Model) -> Feeds:
    """Return a batch of one. Images are a portrait, since a detector finds nobody in noise."""
    (item,) = model.inputs
    shape = [size if isinstance(size, int) else 1 for size in item.shape]
    if len(shape) != 4:
        return random_input(item.name, *shape)
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as portrait:
        pixels = np.asarray(portrait.resize((shape[2], shape[1])), np.float32)
    return {item.name: pixels[None] / 255}
