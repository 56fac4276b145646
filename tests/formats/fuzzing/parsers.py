"""Fuzz targets. Each takes a folder, and returns a function that parses one damaged input."""

import contextlib
import gzip
import io
import math
import re
import tarfile

import numpy as np
import soundfile
import tifffile
import xxhash
from google.protobuf.message import DecodeError
from huggingface_hub import parse_hf_uri
from huggingface_hub.errors import HfUriError
from onnx import numpy_helper
from PIL import Image

import emery
from emery.base import dim
from emery.base.size_parser import parse_size
from emery.batch._parts import Part
from emery.batch._writing import write_tables
from emery.cli.data_flags import DataFlags
from emery.cli.image_flags import ImageFlags
from emery.formats import protobuf_wire
from emery.formats.hub import parse_address
from emery.formats.nnef.tensors import read_tensor, serialize_tensor
from emery.formats.nnef.tract_dialect import parse_tract_dialect
from emery.formats.onnx.schema import onnx
from emery.formats.onnx.zero_copy import parse_model
from emery.formats.tar import TarFolder
from emery.formats.tensorflow.checkpoint import Checkpoint
from emery.runtime.options import choose_options
from emery.tools.data import arrays, images, labels, sound
from tests.formats.fuzzing import damage
from tests.formats.saved_models import MemoryFolder, checkpoint_files
from tests.formats.test_nnef_files import TRACT_DIALECT
from tests.formats.test_tract_dialect import q4_0
from tests.support.net import Net, floats

_WORDS = ["n", "m", "min(n, m)", "max", "(n - 9)", "n*n", "-m", "1.5", "True", "lambda", "9" * 90]


def _size_text(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice(["n", "m", "n", str(rng.randrange(9))])
    form = rng.choice([*(f"({{}} {sign} {{}})" for sign in "+-*/%"), "min({},{})", "max({},{})"])
    return form.format(*(_size_text(rng, depth - 1) for _ in range(2)))


def _maybe_mutate(text, rng, words=_WORDS):
    return damage.mutate_text(text, rng, words) if rng.random() < 0.7 else text


def dimensions(_):
    """A parsed size must evaluate as it does in Python, and must round-trip through its text."""

    def attempt(rng):
        text = _maybe_mutate(_size_text(rng), rng)
        size = parse_size(text)
        assert parse_size(dim.full_text(size)) == size, text
        sizes = {"n": rng.randrange(20), "m": rng.randrange(20)}
        python = re.sub("/+", "//", " ".join(text.split()))
        with contextlib.suppress(ZeroDivisionError, NameError, TypeError):
            expected = eval(python, {"__builtins__": {"min": min, "max": max}}, sizes)
            if dim.symbols_of([size]) <= sizes.keys():
                assert dim.evaluate(size, sizes) == expected, (text, sizes)

    return attempt


def hub_addresses(_):
    """Where huggingface_hub and Emery both take an address, it means the same to them."""
    parts = ["a", "b.c", "@", "/", "/", "/", "%2F", "refs/pr/1", "refs/convert/a", "spaces/"]

    def attempt(rng):
        text = "hf://" + rng.choice(["", "a/b", "a/b@"]) + "".join(rng.choices(parts, k=4)) + "/m"
        address = parse_address(text)
        with contextlib.suppress(HfUriError):
            uri = parse_hf_uri(text)
            assert address == (uri.type, uri.id, uri.revision, uri.path_in_repo), text

    return attempt


def _run_small_model(rng, **options):
    net = Net()
    model = net.load(net.Neg(net.input("x", ["n", "m"])), backend="reference", **options)
    axes = model.inputs[0].shape
    shape = [n if isinstance(n, int) and 0 <= n < 9 else rng.randrange(4) for n in axes]
    x = np.ones(shape[:6], model.inputs[0].dtype)
    assert model(x).shape == x.shape


def facts(_):
    def attempt(rng):
        fact = f"{_size_text(rng, 2)},{rng.choice(['_', 'm', '3'])},f32"
        words = [*_WORDS, "i64", "bool", "bf16", "object", "_x"]
        _run_small_model(rng, inputs={"x": _maybe_mutate(fact, rng, words)})

    return attempt


def assumptions(_):
    def comparison(rng):
        sign = rng.choice(["<", "<=", "==", ">=", ">"])
        text = sign.join(_size_text(rng, rng.randrange(3)) for _ in range(rng.randint(2, 3)))
        return _maybe_mutate(text, rng) if rng.random() < 0.5 else text

    return lambda rng: _run_small_model(
        rng, assume=[comparison(rng) for _ in range(rng.randint(1, 2))]
    )


def configurations(_):
    text = '{"backends": [{"type": "generic"}], "threads": 2, "cpu_id": 0}'
    words = ["null", "true", "[]", "{}", "1e999", "NaN", "log_output", "native", "9" * 5000]

    def attempt(rng):
        assert choose_options("composite_backend", _maybe_mutate(text, rng, words)).threads

    return attempt


def checkpoints(_):
    """Damage the index before its checksums are computed, or any file afterwards."""
    variables = {"a/bias": floats(3), "a/weights": floats(2, 3), "step": np.array(7, np.int64)}

    def attempt(rng):
        def sometimes(contents):
            return damage.mutate_bytes(contents, rng) if rng.random() < 0.3 else contents

        has_valid_checksums, key = rng.random() < 0.7, rng.choice(list(variables))
        files = checkpoint_files(variables, sometimes if has_valid_checksums else bytes)
        if not has_valid_checksums:
            name = rng.choice(list(files))
            files[name] = damage.mutate_bytes(files[name], rng)
        array = Checkpoint(MemoryFolder(files)).read(key)
        assert has_valid_checksums or np.array_equal(array, variables[key])

    return attempt


def wire_reader(_):
    """Parsing a model in pieces must give what protobuf gives for the whole."""
    net = Net()
    constant = net.Constant(value=numpy_helper.from_array(floats(1030)))
    whole = net.model(
        net.Sum(net.input("x", [1]), floats(1), floats(1030), constant)
    ).SerializeToString()

    def attempt(rng):
        contents = damage.mutate_bytes(whole, rng, rng.choice([250, 250, None]))
        try:
            model, payloads = parse_model(memoryview(contents))
        except DecodeError:
            return "refused"
        assert [end for *_, end in protobuf_wire.iter_fields(memoryview(contents))][-1:] in (
            [],
            [len(contents)],
        )
        constants = (item.t for node in model.graph.node for item in node.attribute)
        for tensor in (*model.graph.initializer, *constants):
            if (payload := payloads.of(tensor)) is not None:
                tensor.raw_data = bytes(payload)
        assert model.graph == onnx.ModelProto.FromString(contents).graph
        return None

    return attempt


def nnef_dialect(_):
    words = [
        "fragment",
        "graph",
        "[]",
        "(1, w)",
        "'a'",
        'i"',
        "1e999",
        "9" * 500,
        "<?>",
        "-",
        "[0]",
        "<",
    ]

    def attempt(rng):
        assert parse_tract_dialect(damage.mutate_text(TRACT_DIALECT, rng, words)).graph

    return attempt


def nnef_tensors(_):
    originals = [
        serialize_tensor(floats(2, 3).astype(dtype)) for dtype in ("f4", "f2", "i8", "u1", "?")
    ]
    originals += [q4_0(2, 32, item_type=item_type)[1] for item_type in (0x2040, 0x3040)]

    def attempt(rng):
        contents = damage.mutate_bytes(rng.choice(originals), rng, 56)
        assert math.prod(read_tensor(memoryview(contents), "w.dat").shape) <= 8 * len(contents)

    return attempt


def _with_checksums(contents):
    blocks = [bytearray(contents[at : at + 512]) for at in range(0, len(contents), 512)]
    for block in (block for block in blocks if block[257:262] == b"ustar"):
        block[148:156] = b" " * 8
        block[148:155] = b"%06o\0" % sum(block)
    return b"".join(blocks)


def archives(_):
    sparse = {"GNU.sparse.map": "0,4,900,4", "GNU.sparse.size": "1000"}
    later = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": "99"}
    originals = []
    for form, extras in [("GNU", {}), ("PAX", {"size": "8"}), ("PAX", sparse), ("PAX", later)]:
        stream, kind = io.BytesIO(), getattr(tarfile, f"{form}_FORMAT")
        with tarfile.open(fileobj=stream, mode="w", format=kind) as archive:
            member = tarfile.TarInfo(f"{'é' * 60}/graph.nnef")
            member.size, member.pax_headers = 8, extras
            archive.addfile(member, io.BytesIO(b"1\n0\n4\n\0\0"))
        originals.append(stream.getvalue()[:3072])
    numbers = [b"77777777777", b"-0000002000", b"\xff" * 11, b"\x80" + b"\x7f" * 10, b"0" * 11]

    def attempt(rng):
        contents = bytearray(rng.choice(originals))
        for _ in range(rng.randint(1, 2)):
            header = rng.choice([0, 1024])
            match rng.randrange(4):
                case 0:
                    contents[header + 124 : header + 135] = rng.choice(numbers)
                case 1:
                    contents[header + 156] = rng.choice(b"0125LKSxg")
                case 2:
                    records = damage.mutate_text(contents[512:800].decode("latin-1"), rng)
                    contents[512:1024] = records.encode("latin-1", "ignore")[:512].ljust(512, b"\0")
                case 3:
                    contents = bytearray(
                        damage.mutate_bytes(contents, rng, 1600).ljust(1600, b"\0")
                    )
        contents = _with_checksums(contents)
        packed = gzip.compress(contents, 1, mtime=0)
        contents = rng.choice([contents, contents, packed, damage.mutate_bytes(packed, rng)])
        TarFolder(memoryview(contents), ["graph.nnef"]).read("graph.nnef")

    return attempt


def saved_models(folder):
    """Damage the index of a saved model, and give the file a checksum that fits."""
    net = Net()
    proto = net.model(net.Add(net.input("x", ["n"]), floats(1), out="y"))
    data = emery.ModelData.from_onnx_bytes(proto.SerializeToString()).add_parameter("p", floats(1))
    options = {"inputs": {"x": "m"}, "assume": ["m < 9"], "backend": "reference"}
    emery.load(data.add_node("Gemm", [], "unused", alpha=np.inf), outputs=["y"], **options).save(
        folder / "model.emery"
    )
    original = (folder / "model.emery").read_bytes()
    index_offset = int.from_bytes(original[24:32], "little")
    words = ["null", "true", "[]", "{}", "-1", "1e999", "9" * 30, '"f32"', '"object"', '"_read"']
    words += ['{"view":[64,9]}', '{"tuple":[]}', '{"dict":[[1],[2]]}', '{"Target":[]}', "[" * 9999]

    def attempt(rng):
        tokens = re.findall(r'"[^"]*"|\w+|.', index := original[index_offset:].decode())
        values = [n for n, token in enumerate(tokens) if token not in "[]{},:"]
        tokens[rng.choice(values)] = rng.choice([*words, *(tokens[n] for n in values)])
        index = "".join(tokens) if rng.random() < 0.8 else damage.mutate_text(index, rng, words)
        body = original[64:index_offset] + index.encode(errors="replace")
        size, checksum = (64 + len(body)).to_bytes(8, "little"), xxhash.xxh3_128_digest(body)
        emery.load(original[:16] + size + original[24:32] + checksum + bytes(16) + body)

    return attempt


def _capture_bytes(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def label_files(folder):
    originals = [
        ("labels.txt", "ant\nкот 1\r\ndog, big\n"),
        ("labels.json", '["ant", "кот", 3]'),
        ("labels.json", '{"id2label": {"1": "dog", "0": "ant"}}'),
        ("labels.json", '{"dog": 1, "ant": 0}'),
        ("labels.json", '{"0": ["n01", "ant"], "1": ["n02", "dog"]}'),
    ]

    def attempt(rng):
        name, text = rng.choice(originals)
        contents = damage.mutate_text(
            text, rng, ["null", "[]", "{}", "\\ud800", "9" * 5000]
        ).encode()
        (folder / name).write_bytes(rng.choice([contents, damage.mutate_bytes(contents, rng)]))
        read = labels.read_labels(str(folder / name))
        _, (best,) = labels.top_classes({"y": np.arange(len(read))}, read, 1)
        assert best[0]["label"] == read[-1]

    return attempt


def feed_files(folder):
    x, path = floats(2, 3), folder / "feed"
    originals = [
        (arrays.read_numpy, _capture_bytes(lambda file: np.save(file, x))),
        (arrays.read_numpy, _capture_bytes(lambda file: np.savez(file, x=x))),
        (arrays.read_numpy, _capture_bytes(lambda file: np.savez_compressed(file, x=x, y=x))),
        (arrays.read_tensor, numpy_helper.from_array(x, "x").SerializeToString()),
        (arrays.read_json, b'{"x": [[1, 2.5], [3, -4e2]], "y": true}'),
    ]

    def attempt(rng):
        read, contents = rng.choice(originals)
        path.write_bytes(damage.mutate_bytes(contents, rng))
        read(str(path))

    return attempt


def media(_):
    picture = Image.fromarray(np.arange(72, dtype=np.uint8).reshape(4, 6, 3))
    pictures = [
        _capture_bytes(lambda file, kind=kind: picture.save(file, kind))
        for kind in ("PNG", "JPEG", "GIF", "BMP", "TIFF", "PPM", "WEBP")
    ]
    pictures += [
        _capture_bytes(lambda file: picture.resize((40, 33)).save(file, "JPEG")),
        _capture_bytes(lambda file: tifffile.imwrite(file, np.asarray(picture, np.uint16))),
        _capture_bytes(lambda file: tifffile.imwrite(file, floats(4, 6))),
    ]
    recordings = [
        _capture_bytes(
            lambda file, kind=kind: soundfile.write(file, floats(50, 2) / 9, 8000, format=kind)
        )
        for kind in ("WAV", "FLAC", "OGG")
    ]
    recordings.append(recordings[0][:40] + bytes(4) + recordings[0][44:])  # With no length.
    f32 = np.dtype(np.float32)
    reader = images.ImageReader("x", f32, [1, 3, 4, 4], images.ImageOptions())

    def attempt(rng):
        original = rng.choice([*pictures, *recordings, *recordings])
        contents = damage.mutate_bytes(original, rng, rng.choice([60, None]))
        if original in pictures:
            assert reader.read(contents).shape == (1, 3, 4, 4)
        else:
            assert sound.read_sound(contents, "x", f32, [1, None]).ndim == 2

    return attempt


def tables(folder):
    """A table is refused, or each of its rows gets a result or an error, in any output format."""
    net = Net()
    model = net.load(net.Neg(net.input("x", ["n", 2])), backend="reference")
    originals = {
        "in.csv": 'id,a,b\n007,1.5,2\n"=x, ""y""",NA,-3e2\n',
        "in.jsonl": '{"id": {"k": [1]}, "a": 1.5, "b": [2]}\n{"a": "NA", "b": [-3e2]}\n',
    }
    words = ['"', ";", "\t", "\r", "'", "[[1]]", "[", "1,5", "1e999", "9" * 30, "null", "{}", "\0"]

    def attempt(rng):
        name, text = rng.choice(list(originals.items()))
        contents = damage.mutate_text(text, rng, words).encode(errors="replace")
        (folder / name).write_bytes(rng.choice([contents, damage.mutate_bytes(contents, rng)]))
        flags = DataFlags(ImageFlags(), columns=["x=?"], decimal_comma=rng.random() < 0.2)
        job = flags.job(model, folder / name, output := folder / f"out{name[2:]}", None)
        parts = [Part.from_bytes(part) for part in job.run(0, job.part_count)]
        assert sum(len(part.table) + part.empty_rows for part in parts) == sum(job.dataset.lengths)
        for part in parts:
            results, errors = part.table.columns[-2:]
            assert results.is_null().equals(errors.is_valid())
        write_tables([part.table for part in parts], job.schema, output, ())

    return attempt


TARGETS = {
    target.__name__: target
    for target in (
        *(dimensions, facts, assumptions, configurations, checkpoints, wire_reader),
        *(hub_addresses, tables),
        *(nnef_dialect, nnef_tensors, archives, label_files, feed_files, media, saved_models),
    )
}
