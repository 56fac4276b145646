"""The instruction sets that code is generated for."""

import functools
import os
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from emery.base.errors import BackendError
from emery.codegen.llvm_thread import on_llvm_thread

CACHE_LINE = 64  # Bytes, on every supported CPU.


@dataclass(frozen=True)
class Target:
    """An instruction set and CPU to generate code for.

    Generators depend only on `lanes` (f32 elements in a vector), `registers` (the number of vector
    registers), the features and the properties below.
    """

    name: str
    triple: str
    cpu: str
    features: str
    lanes: int
    registers: int
    embeds_sizes: bool = True  # If False, constant sizes are arguments too, so more code is shared.

    @property
    def architecture(self) -> str:
        machine = self.triple.partition("-")[0]
        return "aarch64" if machine == "arm64" else machine

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def baseline(self) -> "Target":
        """The target that every CPU of this architecture can run."""
        cpu = "x86-64" if self.architecture == "x86_64" else "generic"
        return replace(PORTABLE, triple=self.triple, cpu=cpu)

    @property
    def required_features(self) -> list[str]:
        """The features that generators use. A host has many more, which change no result."""
        needed = next((n for t, n in _NEEDED_FEATURES.items() if t.name == self.name), ())
        return [*needed, *filter(self.has, _DOT_PRODUCT_FEATURES)]

    @property
    def has_lane_fma(self) -> bool:
        """Whether the FMA can take one lane of a register as an operand, with no broadcast."""
        return self.architecture == "aarch64"

    @property
    def is_double_pumped(self) -> bool:
        """Whether a full vector executes as two halves, so that a half vector costs half."""
        return self.lanes == 16 and self.cpu == "znver4"


_X86 = "x86_64-unknown-linux-gnu"
AVX512 = Target("avx512", _X86, "x86-64-v4", "+avx2,+f16c,+avx512bw", lanes=16, registers=32)
AVX2 = Target("avx2", _X86, "x86-64-v3", "+avx2,+f16c", lanes=8, registers=16)
NEON = Target("neon", "aarch64-unknown-linux-gnu", "generic", "+neon", lanes=4, registers=32)
PORTABLE = Target("portable", "", "", "", lanes=4, registers=16)

_X86_V3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_NEEDED_FEATURES = {
    AVX512: (*_X86_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    AVX2: _X86_V3,
    NEON: (),
}
_DOT_PRODUCT_FEATURES = ("avx512vnni", "avx512bf16", "avxvnni", "dotprod", "bf16")


@functools.cache
@on_llvm_thread
def host_targets() -> dict[str, Target]:
    """The targets that this CPU can run, best first."""
    portable = replace(PORTABLE, triple=llvm.get_process_triple())
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system.
        features = llvm.FeatureMap()
    usable = [
        replace(target, triple=portable.triple)
        for target, needed in _NEEDED_FEATURES.items()
        if target.architecture == portable.architecture and all(map(features.get, needed))
    ]
    if usable and features:  # The best target gets this CPU's name and all of its features.
        tuned = f"{features.flatten()},{usable[0].features}".rstrip(",")
        usable[0] = replace(usable[0], cpu=llvm.get_host_cpu_name(), features=tuned)
    return {target.name: target for target in (*usable, portable)}


def current_target() -> Target:
    """The host's best target, or the lesser one that `EMERY_TARGET` names."""
    targets = host_targets()
    name = os.environ.get("EMERY_TARGET", "").strip().lower() or next(iter(targets))
    if name not in targets:
        raise BackendError(f"EMERY_TARGET is {name!r}, but this CPU runs {', '.join(targets)}")
    return targets[name]
