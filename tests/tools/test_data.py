"""Images, recordings, JSON, tensors and labels, as `emery run` reads them."""

import io
import json
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import pillow_heif
import pytest
import soundfile
import tifffile
from PIL import Image, ImageOps

from emery import Error
from emery.tools.data.image_decoding import decode_image
from emery.tools.data.labels import read_labels
from tests.support.cli import EXPECTED, SHIFT, X, save_identity

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
PLANES = PIXELS.transpose(2, 0, 1)
GRAY = np.asarray(Image.fromarray(PIXELS).convert("L"))
LEVELS = np.random.default_rng(0).integers(0, 2**16, (6, 10, 4), np.uint16)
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
        (
            [1, 9, 10, 3],
            "u1",
            "--letterbox",
            np.pad(PIXELS, [(1, 2), (0, 0), (0, 0)], constant_values=114)[None],
        ),
        (
            [1, "h", "w", 3],
            "u1",
            "--letterbox --resize 3x9 --fill 0",
            np.pad(resize(5, 3), [(0, 0), (2, 2), (0, 0)])[None],
        ),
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


def save_deep_png(path, levels, color_type):
    """Write a 16-bit PNG, which Pillow can do only in gray."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    header = struct.pack(">IIBBBBB", *levels.shape[1::-1], 16, color_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def test_deep_images_keep_their_levels(read_feed):
    gray, rgb = LEVELS[..., 0], LEVELS[..., :3]
    Image.fromarray(gray).save("gray.png")
    Path("gray.pgm").write_bytes(b"P5 10 6 65535\n" + gray.astype(">u2").tobytes())
    save_deep_png("rgb.png", rgb, 2)
    save_deep_png("rgba.png", LEVELS, 6)
    tifffile.imwrite("rgb.tif", rgb, byteorder=">")
    tifffile.imwrite("zip.tif", rgb, compression="zlib")
    for name in ("gray.png", "gray.pgm"):
        np.testing.assert_array_equal(read_feed(name, ["h", "w"], "u2"), gray)
    for name in ("rgb.png", "rgb.tif", "zip.tif"):
        np.testing.assert_array_equal(read_feed(name, ["h", "w", 3], "i4"), rgb)
    np.testing.assert_array_equal(read_feed("rgba.png", ["h", "w", 4], "u2"), LEVELS)
    np.testing.assert_allclose(read_feed("rgb.png", ["h", "w", 3]), rgb / 65535, rtol=1e-6)
    np.testing.assert_array_equal(read_feed("gray.png --scale 257", ["h", "w"]), gray)
    np.testing.assert_allclose(read_feed("gray.png", [1, 1], "u2"), [[gray.mean()]], rtol=0.1)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.int32([[-(2**31), 2**30 + 1]]), "i4"),
        (np.uint32([[2**32 - 1, 5]]), "i8"),
        (np.int16([[-1024, 3071]]), "f4"),
        (np.float32([[-0.5, 1e9]]), "f4"),
    ],
)
def test_values_with_no_fixed_range_are_fed_as_they_are(read_feed, values, dtype):
    tifffile.imwrite("scan.tif", values)
    np.testing.assert_array_equal(read_feed("scan.tif", ["h", "w"], dtype), values)
    with pytest.raises(SystemExit, match="do not fit u8"):
        read_feed("scan.tif", ["h", "w"], "u1")


def test_depth_that_cannot_be_decoded_is_refused(read_feed):
    Path("deep.ppm").write_bytes(b"P6 10 6 65535\n" + LEVELS[..., :3].astype(">u2").tobytes())
    planes = LEVELS[..., :3].transpose(2, 0, 1)
    tifffile.imwrite("planes.tif", planes, photometric="rgb", planarconfig="separate")
    save_deep_png("gray_alpha.png", LEVELS[..., :2], 4)
    for name in ("deep.ppm", "planes.tif", "gray_alpha.png"):
        with pytest.raises(SystemExit, match=r"16.bit"):
            read_feed(name, ["h", "w", 3], "u2")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_jpeg_is_decoded_small_and_lands_where_it_would(read_feed, orientation):
    y, x = np.mgrid[:401, :601]  # The last block of 8 has one row, and one column.
    waves = np.dstack([np.sin(x / 25), np.sin(y / 25), np.sin((x + y) / 50)])
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.uint8(128 + 120 * waves)).save("big.jpg", exif=exif, quality=95)
    assert max(decode_image(Path("big.jpg").read_bytes(), 3, lambda _: 17).pixels.size) == 76
    upright = ImageOps.exif_transpose(Image.open("big.jpg"))
    expected = np.asarray(ImageOps.fit(upright, (24, 24), Image.Resampling.BILINEAR), float)
    assert abs(read_feed("big.jpg --resize 24", ["h", "w", 3], "u1") - expected).mean() < 1


def test_heic_is_read_with_its_extra_and_names_that_otherwise(read_feed, monkeypatch):
    pillow_heif.from_pillow(Image.new("RGB", (16, 16), (200, 40, 90))).save("phone.HEIC")
    pixels = read_feed("phone.HEIC", ["h", "w", 3], "u1")
    np.testing.assert_allclose(pixels, np.full((16, 16, 3), (200, 40, 90)), atol=4)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(SystemExit, match="extra `heif`"):
        read_feed("phone.HEIC", ["h", "w", 3])


@pytest.mark.parametrize(
    ("suffix", "lengths"),
    [
        ("wav", {4: bytes(4), 40: bytes(4)}),
        ("wav", {4: struct.pack("<I", 36), 40: bytes(4)}),
        ("wav", {40: bytes(4)}),
        ("wav", {4: b"\xff" * 4, 40: b"\xff" * 4}),
        ("flac", {22: bytes(4)}),
        ("aiff", {}),
        ("au", {}),
        ("caf", {}),
    ],
)
def test_a_recording_is_read_to_its_end_whatever_its_header_says(read_feed, suffix, lengths):
    soundfile.write(file := io.BytesIO(), SOUND, 16000, format=suffix)
    for offset, length in lengths.items():
        file.getbuffer()[offset : offset + 4] = length
    Path(f"piped.{suffix}").write_bytes(file.getvalue())
    np.testing.assert_array_equal(read_feed(f"piped.{suffix}", ["T", 2], "i2"), SOUND)


def test_a_recording_that_would_be_read_as_empty_is_refused(read_feed):
    soundfile.write("piped.au", np.zeros(9000), 16000)
    Path("piped.au").write_bytes((au := Path("piped.au").read_bytes())[:8] + bytes(4) + au[12:])
    soundfile.write("empty.wav", np.zeros(0), 16000)
    tagged = Path("empty.wav").read_bytes()[8:] + b"LIST" + struct.pack("<I", 4) + b"INFO"
    Path("empty.wav").write_bytes(b"RIFF" + struct.pack("<I", len(tagged)) + tagged)
    for name, message in (("piped.au", "header gives no length"), ("empty.wav", "length of 0")):
        with pytest.raises(SystemExit, match=message):
            read_feed(name, ["T"])


def test_resampling_keeps_the_pitch_and_drops_what_would_alias(read_feed):
    def tone(hertz, rate):
        return 0.4 * np.sin(2 * np.pi * hertz * np.arange(rate // 10) / rate)

    soundfile.write("tones.flac", tone(440, 44100) + tone(15000, 44100), 44100)
    resampled = read_feed("tones.flac --rate 16000", ["T"])
    np.testing.assert_allclose(resampled[200:-200], tone(440, 16000)[200:-200], atol=1e-3)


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
    ("name", "text", "labels"),
    [
        ("keras.json", '{"1": ["n02", "dog"], "0": ["n01", "ant"]}', ["ant", "dog"]),
        ("class_indices.json", '{"dog": 1, "ant": 0}', ["ant", "dog"]),
        ("digits.json", '{"1": 2, "2": 0, "0": 1}', ["2", "0", "1"]),
        ("config.json", '{"label2id": {"dog": 1, "ant": 0}}', ["ant", "dog"]),
        ("vocab.json", '{"<pad>": 0, " ": 1, "a": 2}', ["<pad>", " ", "a"]),
        ("keys.txt", "\na\n\u3000\nb\r\n \r\n", ["", "a", "\u3000", "b", " "]),
        ("names.txt", "ant\ndog\n \n", ["ant", "dog"]),
    ],
)
def test_the_forms_of_label_files(tmp_path, name, text, labels):
    (tmp_path / name).write_bytes(text.encode())
    assert read_labels(str(tmp_path / name)) == labels


def test_labels_with_a_gap_are_refused(tmp_path):
    (tmp_path / "gap.json").write_text('{"ant": 0, "dog": 2}')
    with pytest.raises(Error, match="by its number from 0"):
        read_labels(str(tmp_path / "gap.json"))


def test_top_classes_need_no_labels(emery):
    Path("x.json").write_text("[[1, 5, 3]]")
    save_identity(["n", 3])
    (top,) = emery("run identity.onnx x.json --top 2 --json")["top"]
    assert [(item["class"], item["score"]) for item in top] == [(1, 5), (2, 3)]
    assert "Top classes" in emery("run identity.onnx x.json --top 2")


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
        ("photo.PNG --letterbox", [1, 3, "h", "w"], "no fixed size"),
        ("--top 2", [1, 1], "no output has scores"),
        ("--labels junk.png", [1, 3], "blank and space"),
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
