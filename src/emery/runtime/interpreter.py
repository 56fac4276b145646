"""Run one node in NumPy. The reference backend is a plan made only of such steps."""

import time

import numpy as np

from emery.base import dim
from emery.base.errors import DimensionMismatchError, ExecutionError
from emery.base.size_program import compile_sizes
from emery.ir.builder import blame
from emery.plan.schedule import NumpyStep
from emery.runtime.call import Call
from emery.runtime.memory import check_fits


class InterpretedStep:
    def __init__(self, step: NumpyStep) -> None:
        self._step = step
        self._dtypes = [buffer.dtype for buffer in step.outputs]
        self._shapes = [compile_sizes(buffer.shape) for buffer in step.outputs]
        self._bytes = None if step.defines else compile_sizes(b.nbytes for b in step.outputs)

    def __call__(self, call: Call) -> None:
        step, started = self._step, time.perf_counter()
        arrays = [None if port is None else call.read(port) for port in step.inputs]
        with blame(step.label, ExecutionError):
            if self._bytes:
                check_fits(sum(self._bytes(call.sizes)))
            results = step.op.run(arrays, step.attributes, self._dtypes)
            for buffer, planned, result in zip(step.outputs, self._shapes, results, strict=True):
                if step.defines:
                    self._bind_symbols(buffer.shape, result, call)
                # Later kernels trust the planned shape, so a result that differs must stop here.
                if (shape := planned(call.sizes)) != list(result.shape):
                    raise DimensionMismatchError(
                        f"its result has shape {list(result.shape)}, not {shape}"
                    )
                # Native steps need dense memory, and no result may be a view of an input or weight.
                is_own = result.flags.owndata and not any(result is array for array in arrays)
                call.arrays[buffer] = np.array(result, order="C", copy=None if is_own else True)
        if call.step_seconds is not None:
            call.step_seconds.append(time.perf_counter() - started)

    def _bind_symbols(self, planned: dim.Shape, result: np.ndarray, call: Call) -> None:
        check_fits(result.nbytes)
        if result.ndim != len(planned):
            raise DimensionMismatchError(f"its result has {result.ndim} axes, not {len(planned)}")
        for size, value in zip(planned, result.shape, strict=True):
            if (name := dim.symbol_name(size)) and name in self._step.defines:
                call.sizes[name] = value
