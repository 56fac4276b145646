"""The CPUs that a model can be exported for."""

from dataclasses import replace

from emery.base.errors import check_choice
from emery.base.target import AVX2, AVX512, NEON, Target, current_target

_TARGETS = {
    "x86-64-avx2": AVX2,
    "x86-64-avx512": AVX512,
    "aarch64": NEON,
    "aarch64-dotprod": replace(NEON, features="+neon,+dotprod"),
}


def named_target(name: str) -> Target:
    """The target for a name that `--target` accepts."""
    check_choice("target", name, ("host", *_TARGETS))
    return _TARGETS.get(name) or current_target()
