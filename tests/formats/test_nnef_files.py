"""NNEF folders and archives, invalid files, and `emery convert`."""

import io
import json
import re
import shutil
import subprocess
import sys
import tarfile

import nnef
import numpy as np
import onnx
import pytest

import emery
from emery.formats.nnef.operators import CONVERTERS
from tests.support.net import Net, assert_close, assert_native, floats
from tests.support.nnef import run_in_tract, written_by_emery
from tests.support.process import ROOT

X, WEIGHTS = floats(2, 3), floats(4, 3)
STANDARD = """version 1.0;
extension KHR_enable_fragment_definitions, KHR_enable_operator_expressions;
fragment scaled(x: tensor<scalar>, times: integer) -> (y: tensor<scalar>) {
    y = scaled(x * 2.0, times = times - 1) if times > 1 else x * 2.0;
}
graph network(x) -> (y) {  # Größe: 2 by 3
    x = external(shape = [2, 3]);
    w = variable(shape = [4, 3], label = 'layer 1/w');
    product = linear(x, w);
    last = scaled(product, times = 3);
    y = last;
}
"""
TRACT_DIALECT = """version 1.0;
extension tract_registry tract_core;
extension tract_symbol n;
fragment scaled(x: tensor<scalar>, by: scalar = 8.0) -> (y: tensor<scalar>) { y = x * by; }
graph network(x) -> (y) {
  x = tract_core_external(shape = [n, 3], datum_type = "F32");
  w = variable<scalar>(label = "/layer 1/w", shape = [4, 3]);
  i"a.product" = matmul(x, w, transposeA = false, transposeB = true);
  product = reshape(i"a.product", shape = [(2 * n) / 2, 4]);
  y = scaled(product);
}
"""
both_dialects = pytest.mark.parametrize(
    "text", [STANDARD, TRACT_DIALECT], ids=["standard", "tract"]
)


def save(folder, text=STANDARD, weights=WEIGHTS, encoding="utf-8", **options):
    (folder / "layer 1").mkdir(parents=True, exist_ok=True)
    (folder / "graph.nnef").write_bytes(text.encode(encoding))
    with (folder / "layer 1/w.dat").open("wb") as file:
        nnef.write_tensor(file, weights, **options)
    return folder


def check_model(source):
    model = emery.load(source)
    assert_close(model(X), X @ WEIGHTS.T * 8)
    return model


@both_dialects
def test_folders_and_archives(text, tmp_path):
    folder = save(tmp_path / "внутри/m.nnef", text.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert_native(check_model(folder))
    assert_close(
        check_model(folder / "graph.nnef").run({"x": X}, ["product"])["product"], X @ WEIGHTS.T
    )
    check_model(shutil.make_archive(tmp_path / "flat", "tar", folder))
    packed = tmp_path / "no ending"
    shutil.move(shutil.make_archive(tmp_path / "nested", "gztar", tmp_path / "внутри"), packed)
    check_model(packed)
    check_model(packed.read_bytes())


def test_an_archive_is_never_unpacked(tmp_path):
    path = tmp_path / "m.tar"
    with tarfile.open(path, "w") as archive:
        archive.add(save(tmp_path / "m"), ".")
        archive.addfile(tarfile.TarInfo("../outside"), io.BytesIO())
        archive.addfile(tarfile.TarInfo(str(tmp_path / "absolute")), io.BytesIO())
    check_model(tmp_path / "m")  # The first load of a run fills the cache of code.
    before = set(tmp_path.parent.rglob("*"))
    emery.load(path, backend="reference")
    assert set(tmp_path.parent.rglob("*")) == before


@pytest.mark.parametrize("form", ["tar", "gztar"])
def test_a_truncated_archive(form, tmp_path):
    save(tmp_path / "m", TRACT_DIALECT)
    (tmp_path / "m/noise").write_bytes(floats(9000).tobytes())
    with open(shutil.make_archive(tmp_path / "m", form, tmp_path / "m"), "rb") as file:
        whole = file.read()
    with pytest.raises(emery.ModelError, match="cut short or damaged"):
        emery.load(whole[: len(whole) // 2])


@pytest.mark.parametrize(
    ("entry", "dequantize"),
    [
        (
            "zero_point_linear_quantize(zero_point = 3, scale = [0.5, 1.0, 2.0, 4.0], "
            "bits = 8, signed = true, symmetric = false)",
            lambda q: (q - 3) * [[0.5], [1], [2], [4]],
        ),
        (
            "min_max_linear_quantize(min = -1.0, max = 1.0, "
            "bits = 8, signed = true, symmetric = true)",
            lambda q: q / 127,
        ),
    ],
)
def test_quantized_weights(entry, dequantize, tmp_path):
    quantized = (WEIGHTS * 20).astype(np.int8)
    (save(tmp_path, weights=quantized, quantized=True) / "graph.quant").write_text(f'"w": {entry};')
    assert_close(emery.load(tmp_path)(X), (X @ dequantize(quantized).T * 8).astype(np.float32))
    (tmp_path / "graph.quant").unlink()
    with pytest.raises(emery.ModelError, match=r"graph\.quant does not say"):
        emery.load(tmp_path)


@both_dialects
@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("layer 1/w", "../w", emery.ModelError, "outside the model's folder"),
        ("layer 1/w", "other", emery.ModelError, "other.dat"),
        ("[4, 3]", "[3, 4]", emery.ModelError, r"its file's is \[4, 3\]"),
        ("(product", "(((product", emery.ModelError, "10"),
        ("(product", "(absent", emery.ModelError, "absent"),
        ("(product", "(" + "[" * 10**5, emery.Error, "nested too deep|cannot be read"),
        ("(product", "(" + "-" * 10**5 + "product", emery.LimitError, "nested"),
        ("endless", "", emery.Error, "without end|cycle"),
    ],
    ids=lambda item: str(item)[:12],
)
def test_an_invalid_model_is_rejected(text, old, new, error, message, tmp_path):
    endless = text.replace("times - 1", "times").replace("x * by", "scaled(x)")
    with pytest.raises(error, match=message):
        emery.load(save(tmp_path, text.replace(old, new) if new else endless))


def test_a_damaged_tensor_file(tmp_path):
    path = save(tmp_path, TRACT_DIALECT) / "layer 1/w.dat"
    whole = path.read_bytes()
    for damaged in (b"", whole[:50], whole[:-4], whole + b"more", b"NO" + whole[2:]):
        path.unlink()
        path.write_bytes(damaged)
        with pytest.raises(emery.ModelError, match=r"w\.dat"):
            emery.load(tmp_path)


def test_all_missing_operators_are_listed(tmp_path):
    text = TRACT_DIALECT.replace("matmul", "tract_core_submodel").replace("x * by", "mine(x)")
    with pytest.raises(
        emery.UnsupportedOperatorError, match=r"submodel' in 'a.product'\n.*'mine' in 'y'"
    ):
        emery.load(save(tmp_path, text))


def test_a_folder_that_holds_no_model(tmp_path):
    with pytest.raises(emery.ModelError, match=r"holds none of .*graph\.nnef"):
        emery.load(tmp_path)


def convert(folder, net, *outputs, arguments="-o m.nnef.tgz"):
    onnx.save(net.model(*outputs), folder / "m.onnx")
    command = [sys.executable, "-m", "emery", "convert", "m.onnx", *arguments.split()]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_convert_fixes_sizes_and_makes_names_identifiers(tmp_path):
    net = Net()
    x = net.input("in');\n#", ["batch", "width"])
    outputs = net.Mul(x, net.constant(2.0, "../graph"), out="graph"), net.Neg(x, out="0/y"), x
    assert "give 'width' with --size" in convert(tmp_path, net, *outputs).stderr
    report = json.loads(
        convert(tmp_path, net, *outputs, arguments="-o m.tgz -s width=3 --json").stdout
    )
    assert report["sizes"] == {"batch": 1, "width": 3}
    model = emery.load(tmp_path / "m.tgz")
    for side in ("inputs", "outputs"):
        assert [item["written_as"] for item in report[side]] == [
            i.name for i in getattr(model, side)
        ]
    assert_close(run_in_tract(tmp_path / "m.tgz", X[:1]), [X[:1] * 2, -X[:1], X[:1]])
    with tarfile.open(tmp_path / "m.tgz") as archive:
        assert archive.getnames() == ["graph.nnef", "___graph.dat"]


def test_convert_lists_what_it_cannot_write_and_keeps_the_old_file(tmp_path):
    net = Net()
    x, ids = net.input("x", [3]), net.input("ids", [3], np.int64)
    outputs = (
        net.CumSum(x, 0, name="sums"),
        net.Add(ids, ids, name="twice"),
        net.NonZero(x, name="where"),
    )
    (tmp_path / "m.nnef.tgz").write_text("old")
    process = convert(tmp_path, net, *outputs)
    assert process.returncode == 1
    for line in (
        "CumSum in 'sums'",
        "Add on i64 in 'twice'",
        "NonZero with sizes that depend on data",
    ):
        assert line in process.stderr
    assert (tmp_path / "m.nnef.tgz").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.nnef.tgz", "m.onnx"]


def test_a_nonempty_folder_is_not_replaced(tmp_path):
    with pytest.raises(emery.Error, match="not empty"):
        written_by_emery(save(tmp_path / "m.nnef"), tmp_path / "m.nnef")
    check_model(tmp_path / "m.nnef")
    with pytest.raises(emery.Error, match="must end in"):
        written_by_emery(tmp_path / "m.nnef", tmp_path / "m.onnx")


def test_the_manual_lists_the_tract_operators():
    section = (ROOT / "docs/formats.md").read_text().split("these are supported:")[1].split("#")[0]
    own = {name for name in CONVERTERS if name.startswith("tract_")}
    names = {re.sub("tract_(core_|onnx_|transformers_)?", "", name) for name in own}
    assert re.findall(r"\w+", section) == sorted(names - {"deconv", "max_pool", "round"})
