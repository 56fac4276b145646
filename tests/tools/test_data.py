"""Images, recordings, JSON, tensors and labels, as `emery run` reads them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image

from tests.support.cli import EXPECTED, SHIFT, X, save_identity

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
PLANES = PIXELS.transpose(2, 0, 1)
GRAY = np.asarray(Image.fromarray(PIXELS).convert("L"))
SOUND = np.random.default_rng(0).integers(-9000, 9000, (40, 2), np.int16)


@pytest.fixture
def read_feed(emery):
    """A function that returns the array that an input of some type gets from the arguments."""
    Image.fromarray(PIXELS).save("photo.PNG")
    soundfile.write("sound.wav", SOUND, 16000)

    def run(arguments, shape, dtype=np.float32):
        save_identity(shape, dtype)
        emery(f"run identity.onnx {arguments} -o y.npy --backend reference")
        return np.load("y.npy")

    return run


def resize(width, height):
    return np.asarray(Image.fromarray(PIXELS).resize((width, height), Image.Resampling.BILINEAR))


@pytest.mark.parametrize(
    ("shape", "dtype", "flags", "expected"),
    [
        (["n", 3, "h", "w"], "f4", "", PLANES[None] / 255),
        ([1, 6, 10, 3], "u1", "", PIXELS[None]),
        (["h", "w", 3], "u1", "--bgr", PIXELS[..., ::-1]),
        ([None] * 4, "f4", "--layout NHWC --scale 1", PIXELS[None]),
        ([1, 4, 5, 3], "u1", "", resize(5, 4)[None]),
        ([1, 3, "w", 3], "u1", "--layout nhwc", resize(5, 3)[None]),
        ([1, "h", "w", 3], "u1", "--resize 7x2", resize(2, 7)[None]),
        ([1, "h", "w", 3], "u1", "--resize 6", PIXELS[None, :, 2:8]),
        ([1, 4, 4, 3], "u1", "--layout nhwc --resize 6", PIXELS[None, 1:5, 3:7]),
        ([1, 1, 6, 10], "f2", "--scale 1", GRAY[None, None]),
        (["n", 6, 10], "i1", "--mean 128", GRAY[None] - 128.0),
        (
            [3, 6, 10],
            "f4",
            "--mean 0.4,0.5,0.6 --std 0.25",
            (PLANES / 255 - np.reshape([0.4, 0.5, 0.6], (3, 1, 1))) * 4,
        ),
    ],
)
def test_an_image_is_converted_to_the_input_type(read_feed, shape, dtype, flags, expected):
    np.testing.assert_allclose(read_feed(f"photo.PNG {flags}", shape, dtype), expected, atol=1e-6)


def test_images_as_cameras_and_editors_save_them(read_feed):
    def read(name):
        return read_feed(name, ["h", "w", 3], "u1")

    rotated, exif = Image.fromarray(np.rot90(PIXELS)), Image.Exif()
    exif[0x0112] = 6
    rotated.save("rotated.png", exif=exif)
    np.testing.assert_array_equal(read("rotated.png"), PIXELS)
    Image.fromarray(GRAY.astype(np.uint16) * 257).save("deep.png")
    np.testing.assert_array_equal(read("deep.png"), np.dstack([GRAY] * 3))
    Image.fromarray(PIXELS).quantize(256).save("palette.gif")
    np.testing.assert_array_equal(read("palette.gif"), PIXELS)
    Image.fromarray(np.dstack([PIXELS, GRAY * 0])).save("clear.png")
    assert read("clear.png").min() == 255
    Image.fromarray(PIXELS).convert("CMYK").save("print.tif")
    np.testing.assert_array_equal(read("print.tif"), PIXELS)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        (["n", "T"], "f4", SOUND.mean(1)[None] / 2**15),
        (["n", 40, 1], "f4", SOUND.mean(1)[None, :, None] / 2**15),
        ([1, 2, "T"], "i2", SOUND.T[None]),
    ],
)
def test_a_recording_is_converted_to_the_input_type(read_feed, shape, dtype, expected):
    np.testing.assert_allclose(read_feed("x=sound.wav", shape, dtype), expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_and_tensors(emery, encoding):
    Path("both.json").write_text(json.dumps({"shift": SHIFT.tolist(), "x": X.tolist()}), encoding)
    Path("x.json").write_text(json.dumps(X.astype(int).tolist()), encoding)
    onnx.save_tensor(onnx.numpy_helper.from_array(SHIFT, "shift"), "named.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(X, "other"), "other.pb")
    for feeds in ("both.json", "named.pb x.json", "other.pb shift.npy"):
        emery(f"run model.onnx {feeds} -o y.npy")
        np.testing.assert_array_equal(np.load("y.npy"), EXPECTED)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "ant\nкот\x85 1\ndog, big"),
        ("labels.txt", "\ufeffant \r\nкот\x85 1\r\ndog, big\r\n\r\n"),
        ("labels.json", '["ant", "кот\x85 1", "dog, big"]'),
        ("config.json", '{"id2label": {"2": "dog, big", "0": "ant", "1": "кот\x85 1"}}'),
    ],
)
def test_top_classes(emery, name, text):
    Path(name).write_bytes(text.encode())
    Path("x.json").write_text("[[1, 5, 3], [9, 5, 3]]")
    save_identity(["n", 3])
    top = emery(f"run identity.onnx x.json --labels {name} --top 2 --json")["top"]
    assert [[(item["label"], item["score"]) for item in row] for row in top] == [
        [("кот\x85 1", 5), ("dog, big", 3)],
        [("ant", 9), ("кот\x85 1", 5)],
    ]
    assert "dog, big" in emery(f"run identity.onnx x.json --labels {name}")


@pytest.mark.parametrize(
    ("arguments", "shape", "message"),
    [
        ("junk.png", [1, 3, 4, 4], "'junk.png': it is not an image"),
        ("truncated.png", [1, 3, 4, 4], "cannot be read"),
        ("absent.png", [1, 3, 4, 4], "cannot read 'absent.png'"),
        ("photo.PNG", [5], "takes no image"),
        ("photo.PNG --layout nhwc", [1, 3, 9, 9], "takes no image laid out as nhwc"),
        ("photo.PNG --mean 1,2", [1, 3, 4, 4], "one number, or 3"),
        ("photo.PNG --std 0", [1, 3, 4, 4], "std not zero"),
        ("photo.PNG --resize 3", [1, 3, 9, 9], "cannot fill"),
        ("photo.PNG --resize 99999x99999", [1, 3, "h", "w"], "at most"),
        ("z=photo.PNG", [1, 3, 4, 4], "no input named 'z'"),
        ("junk.wav", ["T"], "not a recording"),
        ("sound.wav", [3, "T"], "3 channels"),
        ("junk.json", [1], "not JSON"),
        ("twice.json", [1], "'x' twice"),
        ("ragged.json", [2, 2], "not an array"),
        ("junk.pb", [1], "not an ONNX tensor"),
        ("--labels junk.png", [1, 7], "there are 1 labels, but the outputs are 'y'"),
        ("--labels truncated.png", [1, 7], "not UTF-8"),
    ],
)
def test_a_bad_file_is_one_message(read_feed, arguments, shape, message):
    for suffix in ("png", "wav", "json", "pb"):
        Path(f"junk.{suffix}").write_text("junk")
    Path("truncated.png").write_bytes(Path("photo.PNG").read_bytes()[:90])
    Path("twice.json").write_text('{"x": [1], "x": [2]}')
    Path("ragged.json").write_text("[[1, 2], [3]]")
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        read_feed(arguments, shape)
