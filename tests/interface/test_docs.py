"""The examples in docs/ run as written."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.exports import emulator, installed
from tests.support.onednn import has_onednn
from tests.support.process import ROOT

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
    command = f'emery() {{ {shlex.quote(sys.executable)} -m emery "$@"; }}\n'
    return subprocess.check_output(["sh", "-ec", command + script], text=True)


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
