"""Install as users do, in a new environment. `make test-install` runs these."""

import json
import os
import subprocess
import sys
import venv

import pytest

from tests.support.process import ROOT

pytestmark = pytest.mark.install


def build_wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    assert wheel.name.endswith("-py3-none-any.whl")
    return wheel


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("requirement", [build_wheel, git_url])
def test_the_demo_runs_outside_the_checkout(tmp_path, requirement):
    venv.create(tmp_path / "env", with_pip=True)
    bin_folder = tmp_path / "env/bin"
    install = [bin_folder / "pip", "install", "--quiet", "--only-binary", ":all:"]
    subprocess.run([*install, requirement(tmp_path)], check=True)
    # With nothing else on the path, the demo cannot be using a compiler or linker.
    environment = {"PATH": str(bin_folder), "EMERY_CACHE_DIR": str(tmp_path / "cache")}
    environment |= {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}
    output = subprocess.check_output(["emery", "demo", "--json"], cwd=tmp_path, env=environment)
    assert json.loads(output)["accuracy"] > 0.98
