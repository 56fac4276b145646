"""The stages that run in NumPy. The reference backend is a plan made only of them."""

import itertools
import time
from collections.abc import Callable, Mapping
from operator import itemgetter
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
# Each result's position, the number of its value, and its shape unless it is boxed.
_PlannedResults = list[tuple[int, int, tuple[int, ...] | None]]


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
        symbols = data.shapes.symbols
        self._symbol_values = itemgetter(*symbols) if symbols else lambda _: ()
        self._last_planned: tuple[Any, _PlannedResults] = None, []

    def run(
        self, values: list[Any], sizes: dict[str, int], _: Arena, seconds: list[float] | None
    ) -> None:
        """Put the results in `values`, and add any data-dependent sizes to `sizes`."""
        data, attributes = self.data, self._attributes
        started = 0.0 if seconds is None else time.perf_counter()
        arrays = []
        for source in data.inputs:
            arrays.append(None if source is None else values[source])
        if self.bodies:
            attributes = attributes | {name: body(sizes) for name, body in self.bodies.items()}
        try:
            if data.new_symbols:
                results = self._implementation(arrays, attributes, self._dtypes)
                self._bind_symbols(results, sizes)
                planned = self._planned_results(sizes)
            else:
                planned = self._planned_results(sizes)
                results = self._implementation(arrays, attributes, self._dtypes)
            for position, number, shape in planned:
                result = results[position]
                # Later kernels trust the planned shape, so a result that differs stops here.
                if shape is not None and shape != result.shape:
                    raise DimensionMismatchError(
                        f"its result has shape {list(result.shape)}, not {list(shape)}"
                    )
                values[number] = result if shape is None else as_contiguous(result)
        except Exception:
            with error_context(data.label, ExecutionError):  # Only a failure pays for entering it.
                raise
        if self._check:
            self._check(sizes)
        if seconds is not None:
            seconds.append(time.perf_counter() - started)

    def _bind_symbols(self, results: list[Any], sizes: dict[str, int]) -> None:
        for name, position, axis in self.data.new_symbols:
            if (found := results[position].ndim) != (rank := self.data.outputs[position][2]):
                raise DimensionMismatchError(f"its result has {found} axes, not {rank}")
            sizes[name] = results[position].shape[axis]

    def _planned_results(self, sizes: dict[str, int]) -> _PlannedResults:
        """Describe the results for these sizes. Those yet to be computed must fit in memory."""
        last_values, planned = self._last_planned
        if (symbol_values := self._symbol_values(sizes)) != last_values:
            *axes, total_bytes = self._shapes(sizes)
            if not self.data.new_symbols:
                check_memory_fits(total_bytes)
            rest = iter(axes)
            planned = [
                (position, number, None if dtype is None else tuple(itertools.islice(rest, rank)))
                for position, (number, dtype, rank) in enumerate(self.data.outputs)
            ]
            self._last_planned = symbol_values, planned
        return planned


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
