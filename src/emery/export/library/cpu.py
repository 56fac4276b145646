"""Check at run time that the CPU has the features that the kernels use."""

import functools
import operator

from emery.base.dtypes import I32, I64
from emery.base.target import Target
from emery.codegen.constants import machine_code
from emery.codegen.expr import Expr
from emery.codegen.routine import Routine, RoutineBuilder
from emery.export.library.c_structs import Status
from emery.export.library.errors import FallibleBuilder

# LLVM has no intrinsic for cpuid, and llvmlite assembles text only for the host's architecture.
_CPUID = machine_code(
    "cpuid",  # (leaf, subleaf, four ints)
    bytes.fromhex(
        "53 4989d0"  # push rbx; mov r8, rdx
        "89f8 89f1 0fa2"  # mov eax, edi; mov ecx, esi; cpuid
        "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx at r8
        "5b c3"  # pop rbx; ret
    ),
)
_XGETBV = machine_code("xgetbv", bytes.fromhex("31c9 0f01d0 c3"))  # xgetbv of 0; ret

_EAX, _EBX, _ECX = range(3)
_EXTENDED = 0x80000000
# Leaf, subleaf, register and bit.
_X86_BITS = {
    "osxsave": (1, 0, _ECX, 27),
    "fma": (1, 0, _ECX, 12),
    "movbe": (1, 0, _ECX, 22),
    "f16c": (1, 0, _ECX, 29),
    "bmi": (7, 0, _EBX, 3),
    "avx2": (7, 0, _EBX, 5),
    "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "avxvnni": (7, 1, _EAX, 4),
    "avx512bf16": (7, 1, _EAX, 5),
    "lzcnt": (_EXTENDED + 1, 0, _ECX, 5),
}
# The XCR0 bits for the registers that the operating system must save for each thread.
_XCR0_MASKS = {"avx2": 0x06, "avx512f": 0xE6}
# AT_HWCAP or AT_HWCAP2, and the bit.
_ARM_BITS = {"dotprod": (16, 20), "bf16": (26, 14)}


def check_cpu(kernels_target: Target) -> Routine:
    """Generate `check_cpu(error)`, which runs on any CPU of the architecture."""
    code = FallibleBuilder(kernels_target.baseline)
    has = _x86_has if kernels_target.architecture == "x86_64" else _arm_has
    found = {feature: has(code, feature) for feature in kernels_target.required_features}
    if found:
        with code.failing(~functools.reduce(operator.and_, found.values()), Status.UNSUPPORTED_CPU):
            code.append_message("this CPU lacks what the model was exported for:")
            for feature, is_present in found.items():
                with code.if_(~is_present):
                    code.append_message(f" {feature}")
    return code.finish_ok("check_cpu")


def _x86_has(code: RoutineBuilder, feature: str) -> Expr:
    leaf, subleaf, register, bit = _X86_BITS[feature]
    registers = code.stack_array(I32, 4)
    # The first leaf of the basic or the extended range gives that range's highest leaf.
    code.call_void(_CPUID, leaf & _EXTENDED, 0, registers)
    has_leaf = registers[_EAX].to(I64) & 0xFFFFFFFF >= leaf
    code.call_void(_CPUID, leaf, subleaf, registers)
    is_present = has_leaf & (registers[register] >> bit & 1).ne(0)
    if xcr0_mask := _XCR0_MASKS.get(feature):
        xcr0 = code.variable(0)
        with code.if_(_x86_has(code, "osxsave")):
            xcr0.value = code.call(_XGETBV, returns=I32).to(I64)
        is_present &= (xcr0.value & xcr0_mask).eq(xcr0_mask)
    return is_present


def _arm_has(code: RoutineBuilder, feature: str) -> Expr:
    word, bit = _ARM_BITS[feature]
    return (code.call("getauxval", word, returns=I64) >> bit & 1).ne(0)
