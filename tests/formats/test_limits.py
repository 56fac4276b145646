"""Past a limit, the error comes quickly and before memory is allocated. Below it, all is read."""

import gzip
import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

import emery
from emery.formats import unpacking
from emery.formats.tar import read_tar_members
from emery.tools.data.arrays import read_numpy
from tests.formats.bombs import CASES
from tests.formats.test_nnef_files import TRACT_DIALECT, check_model, save
from tests.formats.test_tensorflow_files import constant, load, node, placeholder
from tests.support.process import run_python
from tests.support.tflite import TfliteBuilder

DEEPER_THAN_THE_STACK = 1200


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    source = "from tests.formats.bombs import report_all; report_all(sys.argv[1])"
    return json.loads(run_python(source, tmp_path_factory.mktemp("bombs")))


@pytest.mark.parametrize("name", CASES)
def test_past_a_limit(name, outcomes):
    (_, error, message), (raised, text) = CASES[name], outcomes[name]
    assert raised == error, text
    assert message in text
    assert len(text) < 2000


def test_the_unpack_limit_scales_with_the_file_size(monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_UNPACKED_BYTES", 1000)
    budget = unpacking.UnpackBudget("it", packed_bytes=50)
    budget.add(5000)
    with pytest.raises(emery.LimitError, match="over 5,000 bytes"):
        budget.add(1)


def test_an_archive_that_expands_a_thousandfold_is_read(tmp_path):
    folder = save(tmp_path / "m", TRACT_DIALECT)
    (folder / "a file of zeros").write_bytes(bytes(5 << 20))
    check_model(shutil.make_archive(folder, "gztar", folder))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_sparse_members_hard_links_and_long_names(pack):
    sparse, link = tarfile.TarInfo("é" * 2000), tarfile.TarInfo("link")
    sparse.size, sparse.pax_headers = 4, {"GNU.sparse.map": "1,2,6,2", "GNU.sparse.size": "9"}
    link.type, link.linkname = tarfile.LNKTYPE, sparse.name
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.addfile(sparse, io.BytesIO(b"abcd"))
        archive.addfile(link)
    files = read_tar_members(memoryview(pack(stream.getvalue())))
    assert files == dict.fromkeys([sparse.name, "link"], b"\0ab\0\0\0cd\0")


def test_compressed_npz_files(tmp_path):
    path, x = str(tmp_path / "x.npz"), np.asfortranarray(np.eye(300, 500, 1))
    np.savez_compressed(path, höhe=x)
    np.testing.assert_array_equal(read_numpy(path)["höhe"], x)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", b"")
    with pytest.raises(emery.Error, match="in a way that NumPy does not write"):
        read_numpy(path)


def test_a_long_tensorflow_chain_in_reverse_order():
    count = DEEPER_THAN_THE_STACK
    writes = [node(f"v{n + 1}", "AssignAdd", f"v{n}", "x") for n in range(count)]
    start = node("v", "VariableV2"), constant("c", [5.0]), node("v0", "Assign", "v", "c")
    last = node("y", "Neg", f"v{count}")
    model = load(last, *writes[::-1], *start, placeholder("x"), backend="reference")
    assert model(np.float32(2)) == -5 - 2 * count


def test_many_merges_of_one_long_branch():
    count = DEEPER_THAN_THE_STACK // 3
    parts = [placeholder("x"), placeholder("p", dtype="DT_BOOL"), node("s", "Switch", "x", "p")]
    parts += node("a0", "Identity", "s"), node("b0", "Identity", "s:1")
    for n in range(1, count + 1):
        parts += node(f"a{n}", "Abs", f"a{n - 1}"), node(f"b{n}", "Relu", f"b{n - 1}")
        parts.append(node(f"m{n}", "Merge", f"a{n}", f"b{n}"))
    total = node("y", "AddN", *(f"m{n + 1}" for n in range(count)))
    model = load(*parts, total, backend="reference")
    results = [model.run({"x": np.float32(-2), "p": predicate})["y"] for predicate in (False, True)]
    assert results == [2 * count, 0]


def test_long_tflite_and_nnef_chains():
    count, lite = DEEPER_THAN_THE_STACK + 1, TfliteBuilder()
    x = lite.input("x0", [1])
    for _ in range(count):
        x = lite.op("NEG", x)
    lines = "".join(f"x{n + 1} = neg(x{n});\n" for n in range(count))
    graph = f"graph g(x0) -> (x{count}) {{ x0 = external(shape = [1]); {lines} }}"
    texts = (f"version 1.0;\n{mark}{graph}".encode() for mark in ("", "extension tract_core;\n"))
    for contents in (lite.set_outputs(x).to_bytes(), *texts):
        assert emery.load(contents, backend="reference")([3.0]).tolist() == [-3]
