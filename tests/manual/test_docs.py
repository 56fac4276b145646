"""The examples in docs/ run as written."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from benchmarks.__main__ import parse_options
from tests.support.decoder import WORDS, decoder, write_tokenizer
from tests.support.exports import emulator, installed
from tests.support.net import Net
from tests.support.onednn import has_onednn
from tests.support.process import ROOT, run_python

PAGES = sorted((ROOT / "docs").glob("*.md"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def _beside_the_demo_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "src/emery/cli/demo_data/digits.onnx", tmp_path)
    np.save("x.npy", np.zeros((2, 1, 8, 8), np.float32))
    with np.load(ROOT / "src/emery/cli/demo_data/held_out.npz") as digits:
        np.savez("samples.npz", pixels=digits["pixels"].astype(np.float32))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(page):
    if "onednn" in page.name and not has_onednn():
        pytest.skip("oneDNN is not installed")
    exec("\n".join(blocks(page, "python")), {})


@pytest.mark.parametrize("page", ["cli.md", "tools.md"])
def test_command_line_examples(page):
    for line in "".join(blocks(ROOT / "docs" / page, "sh")).splitlines():
        command = [sys.executable, "-m", *line.partition("#")[0].split()]
        assert subprocess.check_output(command)


def test_the_way_from_a_model_to_a_c_program():
    page = ROOT / "docs/export.md"
    exporting, running, for_arm = blocks(page, "sh")
    Path("classify.c").write_text(*blocks(page, "c"))
    installed("cc")
    assert in_a_shell(exporting + running).endswith(running.partition("# ")[2])
    installed("aarch64-linux-gnu-gcc")
    in_a_shell(for_arm)
    launched = [*emulator("aarch64", "cortex-a53"), "classify"]
    assert subprocess.check_output(launched, text=True) == running.partition("# ")[2]


def in_a_shell(script):
    commands = f"""
        python() {{ {shlex.quote(sys.executable)} "$@"; }}
        emery() {{ python -m emery "$@"; }}
    """
    return subprocess.check_output(["sh", "-ec", commands + script], text=True, timeout=240)


@pytest.mark.parametrize("line", blocks(ROOT / "docs/batch.md", "sh")[0].splitlines())
def test_the_batch_examples(line):
    for folder in ("rows", "photos"):
        Path(folder).mkdir()
    for path in ("rows.parquet", "rows/first.parquet"):
        pq.write_table(pa.table({"pixels": np.load("x.npy").tolist()}), path)
    for path in ("photos/a.jpg", "photos/b.png"):
        Image.new("RGB", (300, 400)).save(path)
    net = Net()
    means = net.GlobalAveragePool(net.input("image", ["n", 3, 224, 224]))
    onnx.save(net.model(means), "classifier.onnx")
    in_a_shell(line)
    assert pq.read_table("results.parquet")["error"].to_pylist() == [None, None]


def test_a_whole_program_on_emery():
    Path("app.py").write_text("import onnxruntime; print(onnxruntime.InferenceSession.__module__)")
    modules = in_a_shell(*blocks(ROOT / "docs/onnxruntime.md", "sh")).split()
    assert [module.partition(".")[0] for module in modules] == ["emery", "emery"]


def test_generating_text():
    Path("smollm").mkdir()
    onnx.save(decoder(), "smollm/model.onnx")
    words = ["Bread", "is", "made", "of", *map(str, range(WORDS - 4))]
    write_tokenizer(Path("smollm"), words)
    said = in_a_shell(*blocks(ROOT / "docs/streams.md", "sh")).split()
    assert (said[:4], len(said)) == (words[:4], 44)


def test_the_benchmark_takes_the_options_that_are_shown():
    for line in blocks(ROOT / "docs/performance.md", "sh")[0].splitlines():
        arguments = shlex.split(line, comments=True)[2].removeprefix("ARGS=")
        assert parse_options(arguments.split()) != parse_options([])


def test_the_readmes_example():
    assert run_python(blocks(ROOT / "README.md", "python")[0]) == "(3, 10)"


def test_each_addition_in_the_contributors_guide_touches_only_its_file(tmp_path):
    shutil.copytree(ROOT / "src", "src")
    *additions, check = blocks(ROOT / "CONTRIBUTING.md", "python")
    for addition in additions:
        heading, _, source = addition.partition("\n")
        with open(heading.removeprefix("# "), "a") as file:
            file.write(source)
    run_python(check, cwd=tmp_path / "src")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_tests_that_the_promises_name_exist():
    named = re.findall(r"`(\w+/[\w/]+)(?:::(\w+))?`", (ROOT / "docs/reliability.md").read_text())
    assert named
    for module, test in named:
        assert f"def test_{test}" in (ROOT / f"tests/{module}.py").read_text()
