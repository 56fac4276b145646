"""Count the physical cores that the process may use, as `base/host.py` does for Python."""

from emery.base import host
from emery.base.dtypes import I32, I64, U8
from emery.base.target import Target
from emery.codegen.constants import constant_string
from emery.codegen.expr import maximum
from emery.codegen.routine import Routine, RoutineBuilder
from emery.executable.abi import NUMBER_FORMAT
from emery.export.library import allocation

_MAX_CPUS, _WORD_BITS, _PATH_BYTES = 8192, 64, 4096


def count_cores_routine(target: Target, root: str = "") -> Routine:
    """Generate `count_cores()`, which returns at least 1."""
    code, words = RoutineBuilder(target), _MAX_CPUS // _WORD_BITS
    code.skip_optimization()
    allowed, cores = (code.stack_array(I64, words) for _ in range(2))
    for mask in (allowed, cores):
        allocation.clear(mask, words * I64.itemsize)
    code.call("sched_getaffinity", "i32 0", words * I64.itemsize, allowed, returns=I32)
    path, first = code.stack_array(U8, _PATH_BYTES), code.stack_array(I64, 1)
    pattern, mode, number = (
        code.address_of(constant_string(text), U8)
        for text in (f"{root}{host.CPU_FOLDER}/cpu%lld/{host.SIBLINGS_FILE}", "re", NUMBER_FORMAT)
    )
    count = code.variable(0)
    for cpu in code.loop(_MAX_CPUS):
        with code.if_((allowed[cpu // _WORD_BITS] >> cpu % _WORD_BITS & 1).ne(0)):
            # A core is known by the first of its hyperthreads.
            first[0] = cpu
            code.call_variadic("snprintf", [path, _PATH_BYTES, pattern], cpu)
            file = code.call("fopen", path, mode, returns=I64)
            with code.if_(file.ne(0)):
                code.call_variadic("fscanf", [file, number], first)
                code.call("fclose", file, returns=I32)
            core = first[0] % _MAX_CPUS
            word, bit = cores + core // _WORD_BITS, code.index(1) << core % _WORD_BITS
            count.value += (word[0] & bit).eq(0).to(I64)
            word[0] |= bit
    return code.finish("count_cores", maximum(count.value, 1))
