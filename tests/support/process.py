"""Run Python in a process of its own, where a crash or a hang fails only one test."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]

_PRELUDE = "import os, sys, time\nimport numpy as np\nimport emery\n"


def run_python(source, *arguments, cwd=ROOT, **environment):
    """Run a script, which must succeed, and return what it printed.

    It starts with `os`, `sys`, `time`, `np` and `emery` imported.
    """
    finished = subprocess.run(
        [sys.executable, "-c", _PRELUDE + textwrap.dedent(source), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=180,
        cwd=cwd,
        env=os.environ | environment,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


def offline_ray_home(folder):
    """Make a folder fit for `HOME`. Without this file, Ray asks clouds' metadata services."""
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    return folder
