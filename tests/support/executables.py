"""Look inside compiled models, and run size programs."""

import io

from emery.api.model import supplier_of
from emery.base.target import current_target
from emery.compiler import runtime_code
from emery.executable.container import Container, ContainerWriter
from emery.executable.encoding import NotPlainDataError
from emery.native.size_programs import program_of_sizes
from emery.runtime.memory import allocate
from emery.runtime.native import native_runtime
from emery.runtime.sizes import SizeEvaluator


def through_a_file(executable):
    """Write an executable as a container and read it back, unless it is huge or not plain data."""
    if sum(constant.nbytes for constant in executable.program.constants) > 2**28:
        return executable
    try:
        ContainerWriter(file := io.BytesIO()).finish(executable)
    except NotPlainDataError:
        return executable
    memory = allocate(len(file.getbuffer()))
    memory.data[:] = file.getbuffer()
    return Container(memory.data.toreadonly(), "the file").index(has_records=True)


def plan_of(model, user):
    """The plan that a state or a stream of this model runs."""
    return supplier_of(model).graph(user._specialization.key).plan


def evaluator(program):
    return SizeEvaluator(program, native_runtime(lambda: runtime_code(current_target())))


def evaluate_natively(size, sizes):
    """A size's value, wrapped to 64 bits, as generated code computes it."""
    return evaluator(program_of_sizes([size]))(sizes)[0]
