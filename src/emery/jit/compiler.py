"""Compile routines with LLVM, and link them into this process."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from emery.jit.cache import CodeCache
from emery.jit.code import Routine
from emery.jit.target import Target

# Told how many of how many routines are compiled.
Progress = Callable[[int, int], None]

# Part of the cache key: raise it when the same text would be compiled differently.
_PIPELINE_VERSION = 1

# llvmlite has one lock of its own, which a fork in mid-call would leave held in the child.
_llvm_lock = threading.RLock()
os.register_at_fork(
    before=_llvm_lock.acquire, after_in_parent=_llvm_lock.release, after_in_child=_llvm_lock.release
)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    _initialise()
    # MCJIT may put code and constants any distance apart, which only the large model allows.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="static", codemodel="large"
    )


def compile_routine(routine: Routine, target: Target) -> bytes:
    """An object file for `target`, which need not be the host."""
    with _optimised(routine, target) as (machine, module):
        return machine.emit_object(module)


def assembly_of(routine: Routine, target: Target) -> str:
    with _optimised(routine, target) as (machine, module):
        return machine.emit_assembly(module)


@contextmanager
def _optimised(routine: Routine, target: Target) -> Iterator[tuple[Any, Any]]:
    with _llvm_lock, _machine(target) as machine, llvm.parse_assembly(routine.text) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        # Generators write the loops they want, so this only turns variables into registers.
        options = llvm.create_pipeline_tuning_options()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_aggressive_dce_pass()
        with options, llvm.create_pass_builder(machine, options) as builder, passes:
            passes.run(module, builder)
        yield machine, module


class Library:
    """Routines ready to call. Their code is freed with this object."""

    def __init__(
        self, routines: Iterable[Routine], target: Target, progress: Progress | None = None
    ) -> None:
        routines = with_callees(routines)
        objects = _object_files(routines, target, progress)
        with _llvm_lock:
            empty = llvm.parse_assembly("")
            self._engine = llvm.create_mcjit_compiler(empty, _machine(target))
            for code in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.addresses: dict[Routine, int] = {
                routine: self._engine.get_function_address(routine.symbol) for routine in routines
            }
        self._objects = objects  # LLVM reads them in place.

    def keep_forever(self) -> None:
        """For code that other threads may still be running when the interpreter exits."""
        self._engine.detach()


def with_callees(routines: Iterable[Routine]) -> list[Routine]:
    found = dict.fromkeys(routines)
    waiting = list(found)
    while waiting:
        new = [callee for callee in waiting.pop().calls if callee not in found]
        found.update(dict.fromkeys(new))
        waiting += new
    return list(found)


def _object_files(
    routines: list[Routine], target: Target, progress: Progress | None
) -> list[bytes]:
    cache = CodeCache()
    toolchain = (_PIPELINE_VERSION, llvm.llvm_version_info, target.triple, target.cpu)
    keys = {routine: f"{toolchain} {target.features} {routine.symbol}" for routine in routines}
    objects = {routine: code for routine in routines if (code := cache.read(keys[routine]))}
    missing = [routine for routine in routines if routine not in objects]
    for done, routine in enumerate(missing, 1):
        objects[routine] = compile_routine(routine, target)
        cache.write(keys[routine], objects[routine])
        if progress:
            progress(done, len(missing))
    return list(objects.values())
