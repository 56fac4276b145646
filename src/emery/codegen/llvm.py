"""Compile routines with LLVM, and link them into this process or into one object file."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from emery.base.target import Target
from emery.codegen import object_cache
from emery.codegen.llvm_thread import check_memory_for_llvm, on_llvm_thread
from emery.codegen.routine import Routine

# A callback that is given the number of routines compiled so far, and the total to compile.
Progress = Callable[[int, int], None]

# Part of the cache key: raise it when the same text would be compiled differently.
_PIPELINE_VERSION = 1

# Generous estimates of LLVM's memory, to compile text and to link.
_BYTES_PER_CHARACTER, _BYTES_PER_OBJECT = 200, 2**15

# The engine and objects of each garbage-collected library. Freeing them in a finalizer is unsafe.
_retired_engines: list[tuple[Any, list[bytes]]] = []


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _target_machine(target: Target, is_relocatable: bool = False) -> Any:
    _initialize()
    # MCJIT may put code and constants any distance apart, which only the large model allows.
    reloc, model = ("pic", "small") if is_relocatable else ("static", "large")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc=reloc, codemodel=model
    )


@on_llvm_thread
def compile_routine(routine: Routine, target: Target) -> bytes:
    """Compile a routine to an object file for `target`, which need not be the host."""
    with _optimized_module(routine, target) as (machine, module):
        return machine.emit_object(module)


@on_llvm_thread
def assembly_of(routine: Routine, target: Target) -> str:
    with _optimized_module(routine, target) as (machine, module):
        return machine.emit_assembly(module)


@on_llvm_thread
def standalone_object(
    public: Mapping[str, Routine], kernels: Iterable[Routine], target: Target
) -> bytes:
    """Compile one relocatable object file that exports only the names in `public`.

    Only the kernels use the features of `target`, so the rest can run first and check the CPU.
    """
    baseline, kernel_routines = target.baseline, set(with_callees(kernels))
    features = ",".join(f"+{feature}" for feature in target.required_features)
    attributes = f'"tune-cpu"="{target.cpu or baseline.cpu}" "target-features"="{features}"'
    names = {routine.symbol: name for name, routine in public.items()}
    routines = with_callees(public.values())
    check_memory_for_llvm(_BYTES_PER_CHARACTER * sum(len(routine.text) for routine in routines))
    with (
        _target_machine(baseline, is_relocatable=True) as machine,
        llvm.parse_assembly("") as module,
    ):
        for routine in routines:
            text = routine.text_with(attributes) if routine in kernel_routines else routine.text
            module.link_in(llvm.parse_assembly(text))
        for item in (*module.functions, *module.global_variables):
            if item.name in names:
                item.name = names[item.name]
            elif not item.is_declaration:
                item.linkage = "internal"
        _optimize(module, machine, baseline)
        return machine.emit_object(module)


@contextmanager
def _optimized_module(routine: Routine, target: Target) -> Iterator[tuple[Any, Any]]:
    """Yield a target machine and the routine's optimized module, and free both afterwards."""
    check_memory_for_llvm(_BYTES_PER_CHARACTER * len(routine.text))
    with _target_machine(target) as machine, llvm.parse_assembly(routine.text) as module:
        _optimize(module, machine, target)
        yield machine, module


def _optimize(module: Any, machine: Any, target: Target) -> None:
    """Run SROA and clean-up passes only, since generators write exactly the loops they want."""
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    with options, llvm.create_pass_builder(machine, options) as builder, passes:
        passes.run(module, builder)


class JitLibrary:
    """Routines compiled and linked into this process, with their `addresses`.

    The code is freed by the first link after this object is garbage collected.
    """

    def __init__(
        self, routines: Iterable[Routine], target: Target, progress: Progress | None = None
    ) -> None:
        routines = with_callees(routines)
        self._link(routines, _object_files(routines, target, progress), target)

    @on_llvm_thread
    def _link(self, routines: list[Routine], objects: list[bytes], target: Target) -> None:
        while _retired_engines:
            _retired_engines.pop()[0].close()
        check_memory_for_llvm(sum(_BYTES_PER_OBJECT + 2 * len(code) for code in objects))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(target))
        # LLVM reads the objects in place. At exit, other threads may still be running the code.
        weakref.finalize(self, _retired_engines.append, (engine, objects)).atexit = False
        for code in objects:
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self.addresses: dict[Routine, int] = {
            routine: engine.get_function_address(routine.symbol) for routine in routines
        }


def with_callees(routines: Iterable[Routine]) -> list[Routine]:
    """List `routines` and all that they refer to, directly or not, constant data included."""
    found = dict.fromkeys(routines)
    pending = list(found)
    while pending:
        new = [callee for callee in pending.pop().references if callee not in found]
        found.update(dict.fromkeys(new))
        pending += new
    return list(found)


def _object_files(
    routines: list[Routine], target: Target, progress: Progress | None
) -> list[bytes]:
    """Get each routine's object file from the cache, or compile and cache it."""
    toolchain = (_PIPELINE_VERSION, llvm.llvm_version_info, target.triple, target.cpu)
    keys = {routine: f"{toolchain} {target.features} {routine.symbol}" for routine in routines}
    objects = {routine: code for routine in routines if (code := object_cache.read(keys[routine]))}
    missing = [routine for routine in routines if routine not in objects]
    for done, routine in enumerate(missing, 1):
        objects[routine] = compile_routine(routine, target)
        object_cache.write(keys[routine], objects[routine])
        if progress:
            progress(done, len(missing))
    return list(objects.values())
