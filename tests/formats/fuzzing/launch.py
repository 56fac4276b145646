"""Run the fuzzer from a test. HYPOTHESIS_PROFILE=search tries many more, and new, seeds."""

import json
import os
import random
import subprocess
import sys

from tests.support.process import ROOT

_SEARCH_FACTOR = 50


def assert_fuzzing_passes(counts, *options):
    """Fuzz each target `counts[target]` times. Some inputs must work, and some be rejected."""
    is_search = os.environ.get("HYPOTHESIS_PROFILE") == "search"
    times, first = (_SEARCH_FACTOR, random.randrange(2**32)) if is_search else (1, 0)
    jobs = [f"{name}={count * times}" for name, count in counts.items()]
    command = [sys.executable, "-m", "tests.formats.fuzzing", f"--first-seed={first}"]
    process = subprocess.run(
        [*command, *jobs, *options], capture_output=True, text=True, cwd=ROOT, timeout=300 * times
    )
    assert process.returncode == 0, f"from seed {first}: {process.stderr}"
    for name, outcomes in json.loads(process.stdout).items():
        assert {"worked", "refused"} <= outcomes.keys(), f"{name} tests too little: {outcomes}"
