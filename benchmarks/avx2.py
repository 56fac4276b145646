"""Run the benchmark as on a CPU that has only AVX2. onnxruntime has no setting for that."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from emery.base.target import current_target

_MARKER = "EMERY_BENCHMARK_HIDES_AVX512"


def restart_with_only_avx2() -> None:
    """Unless the CPU looks like that already, run this command again with `hide_avx512.c`."""
    target = current_target()
    if target.name == "avx2" and not target.has("avxvnni"):
        return
    if target.architecture != "x86_64" or _MARKER in os.environ:
        sys.exit("--avx2 needs an x86 CPU with AVX2, on which Linux can make CPUID fault")
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("hide_avx512.c"), f"{folder}/hide_avx512.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        environment = os.environ | {"LD_PRELOAD": library, _MARKER: "1"}
        status = subprocess.run([sys.executable, *sys.orig_argv[1:]], env=environment).returncode
    sys.exit(status)
