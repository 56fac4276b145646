import json
import os
import sys
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, settings

from emery.cli.main import main
from emery.codegen.target import AVX512, NEON, host_targets
from tests.support.cli import write_files

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# HYPOTHESIS_PROFILE=search looks for new failures, with fresh seeds and many more examples.
# Only that one shrinks them, which takes minutes where each example is compiled.
settings.register_profile(
    "search",
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    max_examples=2000,
)
settings.register_profile(
    "ci",
    settings.get_profile("search"),
    derandomize=True,
    max_examples=100,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "ci"))

_TILINGS = {"avx512-tiles": AVX512, "neon-tiles": NEON}


@pytest.fixture(autouse=True, scope="session")
def _own_code_cache(tmp_path_factory):
    os.environ["EMERY_CACHE_DIR"] = str(tmp_path_factory.mktemp("code-cache"))


@pytest.fixture
def debug_arena(monkeypatch):
    monkeypatch.setenv("EMERY_DEBUG_ARENA", "1")


@pytest.fixture(params=["avx512", "avx2", "neon", "portable", *_TILINGS])
def target(request, monkeypatch):
    """Force each instruction set. One that the host lacks still lends its lanes and tiles."""
    usable = host_targets()
    if request.param in _TILINGS:
        model = _TILINGS[request.param]
        if model.name in usable:
            pytest.skip("the real instruction set is tested")
        best = next(iter(usable.values()))
        chosen = replace(best, lanes=model.lanes, registers=model.registers)
        monkeypatch.setattr("emery.compiler.options.current_target", lambda: chosen)
        return chosen
    if request.param not in usable:
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setenv("EMERY_TARGET", request.param)
    return usable[request.param]


@pytest.fixture(name="emery")
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a model and feeds. Any other status is a SystemExit."""
    monkeypatch.chdir(tmp_path)
    write_files()

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["emery", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        if (ending.value.code or 0) != status:
            raise ending.value
        output, run.errors = capsys.readouterr()
        return json.loads(output) if "--json" in line else output

    return run
