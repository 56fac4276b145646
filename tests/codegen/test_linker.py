"""Linked code computes the right values, on the host and on an emulated Arm CPU."""

import ctypes
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import emery
from emery.base.dtypes import F32, F64, I64
from emery.base.target import AVX2, CACHE_LINE, NEON, host_targets
from emery.codegen import vector_math
from emery.codegen.constants import constant_bytes, constant_words
from emery.codegen.linker import link
from emery.codegen.llvm import compile_routine
from emery.codegen.relocations import ABIS
from emery.codegen.routine import RoutineBuilder, with_callees
from emery.executable.code import LoadedCode
from tests.support.exports import build, emulator

TABLE = np.array([0.5, 1, 2, 3], np.float32)
EXPECTED = [*np.exp(TABLE) * [1, 2, 3, 4], np.cbrt(2), 7.125, 3 * np.pi]


def every_relocation(target):
    """A routine that stores `EXPECTED`, through each kind of reference that code can make."""
    code = RoutineBuilder(target)
    x = code.pointer_parameter(F32)
    x.store(vector_math.exp(x.load(4)) * code.vector([1, 2, 3, 4], I64).to(F32))
    exponential = code.finish("exponential")

    code = RoutineBuilder(target)
    code.pointer_parameter(F32)[0] = 7.125
    store = code.finish("store")

    code = RoutineBuilder(target)
    results = code.pointer_parameter(F32)
    table = constant_bytes(TABLE.tobytes())
    words = code.address_of(constant_words([table, store]))
    results.store(code.address_of(table, F32).load(4))
    code.call_void(exponential, results)
    results[4] = code.call("cbrtf", code.pointer(words[0], F32)[2], returns=F32)
    code.call_void(code.pointer(words[1], I64), results + 5)
    results[6] = (code.address_of(table, F32)[3].to(F64) * np.pi).to(F32)
    return code.finish("entry")


def linked(routine, target, padding=0):
    routines = [constant_bytes(bytes(padding + 1)), *with_callees([routine])]
    return link([compile_routine(r, target) for r in routines], target.architecture)


@pytest.mark.parametrize("name", host_targets())
def test_on_the_host(name):
    entry = every_relocation(target := host_targets()[name])
    code, results = LoadedCode(linked(entry, target)), np.zeros(len(EXPECTED), np.float32)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.addresses[entry.symbol])(results.ctypes.data)
    np.testing.assert_allclose(results, EXPECTED, rtol=1e-6)
    assert code.addresses[entry.symbol] % CACHE_LINE == 0


def test_on_arm_with_the_code_across_a_page_boundary(tmp_path):
    launcher, entry = emulator("aarch64", "cortex-a53"), every_relocation(NEON)
    program = build(tmp_path, Path(__file__).with_name("run_image.c"), "-ldl", target="aarch64")
    for padding in (0, *range(3 * 4096 - 768, 3 * 4096, CACHE_LINE)):
        image = linked(entry, NEON, padding)
        (tmp_path / "image").write_bytes(image.code)
        fixups = [*image.imports, *((offset, "-") for offset in image.relocations)]
        arguments = [tmp_path / "image", image.symbols[entry.symbol], len(EXPECTED)]
        arguments += [item for fixup in fixups for item in fixup]
        printed = subprocess.check_output([*launcher, program, *map(str, arguments)])
        np.testing.assert_allclose(list(map(float, printed.split())), EXPECTED, rtol=1e-6)


@pytest.mark.parametrize(
    ("place", "target", "expected"),
    [
        (0x1000, 0x6123, 0xB0000020),  # adrp x0, five pages on
        (0x1000, 0x0123, 0xF0FFFFE0),  # adrp x0, one page back
        (0x0FFC, 0x1123, 0x10000020),  # adr x0, four bytes on, to avoid the Cortex-A53's erratum
    ],
)
def test_an_arm_page_address(place, target, expected):
    image = bytearray(place) + struct.pack("<I", 0x90000000)
    ABIS["aarch64"].direct[275](image, place, target)
    assert struct.unpack_from("<I", image, place) == (expected,)


def test_a_branch_that_cannot_reach():
    with pytest.raises(emery.LimitError, match="too large"):
        ABIS["aarch64"].direct[283](bytearray(4), 0, 2**27)


def test_an_unknown_relocation_is_an_error():
    with pytest.raises(emery.BackendError, match=r"aarch64's relocation type \d+"):
        link([compile_routine(every_relocation(AVX2), AVX2)], "aarch64")
