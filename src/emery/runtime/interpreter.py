"""Run one node in NumPy. The reference backend is a plan made only of such steps."""

import time

import numpy as np

from emery.base import dim
from emery.base.errors import DimensionMismatchError, ExecutionError
from emery.ir.builder import blame
from emery.plan.schedule import NumpyStep
from emery.runtime.call import Call
from emery.runtime.memory import check_fits


def run_numpy_step(step: NumpyStep, call: Call) -> None:
    started = time.perf_counter()
    arrays = [None if port is None else call.read(port) for port in step.inputs]
    with blame(step.label, ExecutionError):
        if not step.defines:
            check_fits(sum(dim.evaluate(buffer.nbytes, call.sizes) for buffer in step.outputs))
        results = step.op.run(arrays, step.attributes, [b.dtype for b in step.outputs])
        for buffer, result in zip(step.outputs, results, strict=True):
            _bind_shape(buffer.shape, result.shape, step.defines, call.sizes)
            check_fits(result.nbytes)
            # Native steps need dense memory, and no result may be a view of an input or weight.
            is_own = result.flags.owndata and not any(result is array for array in arrays)
            call.arrays[buffer] = np.array(result, order="C", copy=None if is_own else True)
    if call.step_seconds is not None:
        call.step_seconds.append(time.perf_counter() - started)


def _bind_shape(
    planned: dim.Shape, actual: tuple[int, ...], defines: tuple[str, ...], sizes: dict[str, int]
) -> None:
    for size, value in zip(planned, actual, strict=False):
        if (name := dim.symbol_name(size)) and name in defines:
            sizes[name] = value
    # Later kernels trust the planned shape, so a result that differs must not reach them.
    if len(planned) != len(actual) or tuple(dim.evaluate(s, sizes) for s in planned) != actual:
        raise DimensionMismatchError(
            f"its result has shape {dim.shape_text(actual)}, not {dim.shape_text(planned)}"
        )
