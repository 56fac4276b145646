"""The stages that run in NumPy. The reference backend is a plan made only of them."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from emery.base.errors import DimensionMismatchError, ExecutionError, error_context
from emery.base.memory import check_memory_fits
from emery.executable.programs import NumpyStepData, SizeTensorData
from emery.runtime.arenas import Arena
from emery.runtime.native import NativeRuntime
from emery.runtime.sizes import SizeEvaluator

# Maps the symbols' values to the function that a control-flow operator calls for a body.
BodyBinder = Callable[[Mapping[str, int]], Any]
# An operator's implementation. It takes the arrays, the attributes and the results' dtypes.
Implementation = Callable[[list[Any], dict[str, Any], list[np.dtype | None]], list[Any]]


class InterpretedStep:
    """Runs a NumPy step. Its results may be views of its inputs, as no step overwrites an array."""

    def __init__(
        self,
        data: NumpyStepData,
        implementation: Implementation,
        attributes: dict[str, Any],
        bodies: Mapping[str, BodyBinder],
        runtime: NativeRuntime,
    ) -> None:
        self.data, self.bodies = data, bodies
        self._implementation, self._attributes = implementation, attributes
        self._dtypes = [dtype for _, dtype, _ in data.outputs]
        self._shapes = SizeEvaluator(data.shapes, runtime)
        self._check = data.check and SizeEvaluator(data.check, runtime)

    def run(
        self, values: list[Any], sizes: dict[str, int], _: Arena, seconds: list[float] | None
    ) -> None:
        """Put the results in `values`, and add any data-dependent sizes to `sizes`."""
        data, started = self.data, time.perf_counter()
        arrays = [None if number is None else values[number] for number in data.inputs]
        bodies = {name: body(sizes) for name, body in self.bodies.items()}
        with error_context(data.label, ExecutionError):
            if not data.new_symbols:
                check_memory_fits(self._shapes(sizes)[-1])
            results = self._implementation(arrays, self._attributes | bodies, self._dtypes)
            for name, position, axis in data.new_symbols:
                if (found := results[position].ndim) != (rank := data.outputs[position][2]):
                    raise DimensionMismatchError(f"its result has {found} axes, not {rank}")
                sizes[name] = results[position].shape[axis]
            axes = iter(self._shapes(sizes))
            for (number, dtype, rank), result in zip(data.outputs, results, strict=True):
                # Later kernels trust the planned shape, so a result that differs stops here.
                if dtype is not None and (
                    (shape := list(itertools.islice(axes, rank))) != list(result.shape)
                ):
                    raise DimensionMismatchError(
                        f"its result has shape {list(result.shape)}, not {shape}"
                    )
                values[number] = result if dtype is None else as_contiguous(result)
        if self._check:
            self._check(sizes)
        if seconds is not None:
            seconds.append(time.perf_counter() - started)


class SizeTensorStep:
    """Makes a tensor whose elements are sizes, for a NumPy step or for the caller."""

    def __init__(self, data: SizeTensorData, runtime: NativeRuntime) -> None:
        self.data, self._elements = data, SizeEvaluator(data.elements, runtime)

    def run(self, values: list[Any], sizes: dict[str, int], *unused: object) -> None:
        number, dtype, shape, _ = self.data
        values[number] = np.array(self._elements(sizes)).astype(dtype).reshape(shape)


def as_contiguous(array: np.ndarray) -> np.ndarray:
    """Return the array in contiguous, aligned memory, as kernels need, copying it if necessary."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned:
        return array
    check_memory_fits(array.nbytes)
    return array.copy()
