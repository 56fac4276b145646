"""Fuzz from a test. HYPOTHESIS_PROFILE=search tries many more inputs, with new seeds."""

import json
import os
import random
import subprocess
import sys

from tests.support.process import ROOT

_LONGER = 50


def assert_survives(counts, *options):
    is_search = os.environ.get("HYPOTHESIS_PROFILE") == "search"
    times, first = (_LONGER, random.randrange(2**32)) if is_search else (1, 0)
    jobs = [f"{name}={count * times}" for name, count in counts.items()]
    command = [sys.executable, "-m", "tests.formats.fuzzing", f"--first-seed={first}"]
    done = subprocess.run(
        [*command, *jobs, *options], capture_output=True, text=True, cwd=ROOT, timeout=300 * times
    )
    assert done.returncode == 0, f"from seed {first}: {done.stderr}"
    for name, outcomes in json.loads(done.stdout).items():
        assert {"worked", "refused"} <= outcomes.keys(), f"{name} tests too little: {outcomes}"
