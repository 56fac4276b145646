"""Every kernel family compiles for every target, and runs on those that the host has."""

from dataclasses import replace

import pytest

import emery
from emery.backends.cpu.planner import plan_native
from emery.base.target import AVX2, AVX512, NEON, PORTABLE, host_targets
from emery.codegen.dot_products import has_bf16
from emery.codegen.llvm import compile_routine, with_callees
from emery.compiler.assumptions import Assumptions
from emery.compiler.input_types import InputTypes
from emery.formats.opening import open_onnx
from emery.passes import lower_precision, optimize
from emery.runtime.executor_code import execute_routine
from emery.runtime.thread_pool_code import start_routine
from tests.support.families import every_family, low_precision
from tests.support.net import checker

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
ROUTINE_LABELS = {
    *("elementwise", "gather", "reduce_rows", "reduce_columns", "softmax", "standardise"),
    *("channelwise", "product", "tile", "winograd_input", "winograd_output"),
    *("sliding", "dots", "strips", "recurrence", "running", "scatter", "iterate", "row"),
    *("crosswise", "packing", "scores", "weighted_values", "execute", "drain", "worker", "start"),
}


@pytest.mark.parametrize(
    "foreign",
    [
        AVX512,
        AVX2,
        NEON,
        replace(PORTABLE, triple=AVX2.triple),
        replace(PORTABLE, triple=NEON.triple),
    ],
    ids=lambda target: f"{target.name}-{target.architecture}",
)
def test_every_family_compiles_for_every_target(foreign):
    source = open_onnx(every_family()[0].SerializeToString())
    graph = source.build(InputTypes(source, {}, Assumptions(())).speculative, source.outputs)
    optimize(graph)
    for body in (body for node in graph.nodes for body in node.bodies.values()):
        optimize(body)
    kernels = [step.kernel.routine for step in plan_native(graph, foreign).steps]
    routines = with_callees([*kernels, execute_routine(foreign), start_routine(foreign)])
    assert {r.symbol.removeprefix("emery_").rpartition("_")[0] for r in routines} == ROUTINE_LABELS
    for routine in routines:
        code = compile_routine(routine, foreign)
        assert code[:4] == b"\x7fELF"
        assert int.from_bytes(code[18:20], "little") == ELF_MACHINES[foreign.architecture]


def test_every_family_runs(target, debug_arena):
    model, feeds = every_family()
    checker(model, tolerance=1e-4)(*feeds.values())


@pytest.mark.parametrize("name", sorted({"pentium", "avx2", "neon"} - host_targets().keys()))
def test_a_target_that_the_host_lacks_is_refused(monkeypatch, name):
    monkeypatch.setenv("EMERY_TARGET", name)
    with pytest.raises(emery.BackendError, match=f"'{name}'.*portable"):
        emery.load(every_family()[0])


@pytest.mark.parametrize(
    ("foreign", "extra_features", "instructions"),
    [
        (AVX512, ",+avx512vnni,+avx512bf16", ["vpdpbusd", "dpbf16ps", "cvtneps2bf16"]),
        (AVX512, "", ["pmaddw.d", "pmaddubs"]),
        (AVX2, ",+avxvnni", ["vpdpbusd"]),
        (AVX2, "", ["pmadd.wd", "pmadd.ub"]),
        (NEON, ",+dotprod,+bf16", ["sdot", "bfdot"]),
        (NEON, "", []),
        (replace(PORTABLE, triple=AVX2.triple), "", ["pmadd.wd"]),
    ],
)
def test_low_precision_compiles_for_every_target(foreign, extra_features, instructions):
    foreign = replace(foreign, features=foreign.features + extra_features)
    source = open_onnx(low_precision())
    graph = source.build(InputTypes(source, {}, Assumptions(())).speculative, source.outputs)
    optimize(graph)
    lower_precision(graph, precision := "bf16" if has_bf16(foreign) else "int8")
    routines = with_callees(
        step.kernel.routine for step in plan_native(graph, foreign, precision).steps
    )
    assert all(compile_routine(routine, foreign)[:4] == b"\x7fELF" for routine in routines)
    assert [name for name in instructions if not any(name in r.text for r in routines)] == []
