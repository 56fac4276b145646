"""A `Model`, made ready to serve, whose requests share calls where its rows are independent."""

import contextlib
import itertools
import time
from typing import Any

import numpy as np

from emery.api.model import Model, driver_of, supplier_of
from emery.base import tuning
from emery.base.call_limits import CallLimits, limiting_calls
from emery.base.dtypes import F32
from emery.base.errors import Error
from emery.base.types import PartialTensorType, Type, UnknownType
from emery.loading.supplier import Supplier
from emery.serving._batcher import Batcher, Job, ServerHooks
from emery.tools.random_feeds import choose_sizes, random_feeds

Tensors = dict[str, Any]

_MAP_ENTRY_BYTES = 64
_WARM_UP_SECONDS = 2  # A model may loop without end on feeds that were made up.


class TensorService:
    """Runs a model on the feeds of many requests.

    Attributes:
        interface: its inputs and outputs. A request can name no others, which would need a compile.
        output_types: the interface's, or the file's own word where a type depends on the feeds.
    """

    kind, route = "tensor", "/v2/models/{name}/infer"

    def __init__(self, model: Model, server: ServerHooks) -> None:
        self._driver, supplier = driver_of(model), supplier_of(model)
        self.interface = self._driver.interface
        self.output_types = _output_types(supplier)
        self.label = supplier.origin.files.label if supplier.origin.files else None
        self._driver.default.compile()
        with contextlib.suppress(Error):  # The requests that need it would get the same error.
            self._driver.compile_for_any_shapes()
        self._max_rows = self._choose_max_rows(model)
        if self.output_types != self.interface.outputs:
            # Ranks that are known only at run time need compiles, which the event loop must not do.
            server = server._replace(has_one_request=lambda: False)
        self._batcher = Batcher(self._compute, server)
        end = time.monotonic() + _WARM_UP_SECONDS
        limits = CallLimits(server.max_call_bytes, lambda: time.monotonic() > end)
        with contextlib.suppress(Error), limiting_calls(limits):
            model.run(random_feeds(model, choose_sizes(model, {}), seed=0))

    def check(self, given: Tensors) -> Job[Tensors]:
        """Refuse feeds of the wrong shapes, before they wait or join a batch."""
        driver = self._driver
        arrays = driver.convert_feeds(given)
        specialization, _ = driver.dispatch(arrays, self.interface.default_key)
        size = sum(map(size_of, arrays.values()))
        # Rows were proved independent only under the default specialization's shape guards.
        if not self._max_rows or specialization is not driver.default:
            return Job(arrays, size)
        counts = set(map(len, arrays.values()))
        if len(counts) > 1 or not (rows := counts.pop()):
            return Job(arrays, size)
        group = tuple(arrays[name].shape[1:] for name in self.interface.inputs)
        return Job(
            arrays, size, group, max(rows / self._max_rows, size / tuning.SERVED_BATCH_BYTES)
        )

    async def run(self, job: Job[Tensors]) -> Tensors:
        return await self._batcher.run(job)

    def _choose_max_rows(self, model: Model) -> int:
        """The rows in a full batch, or 0 if requests cannot share a call."""
        shapes = [type_.shape for type_ in self.interface.inputs.values()]
        if not shapes or any(not shape or isinstance(shape[0], int) for shape in shapes):
            return 0
        supplier = supplier_of(model)
        # Only Emery's own kernels give a row the same bits in any batch.
        if (
            supplier.options.executors != ("native",)
            or (analysis := supplier.row_analysis).obstacle
        ):
            return 0
        rows = max(tuning.BATCH_TENSOR_BYTES // analysis.row_bytes, tuning.MIN_BATCH_ROWS)
        return min(rows, tuning.MAX_BATCH_ROWS)

    def _compute(self, requests: list[Tensors]) -> list[Tensors]:
        if len(requests) == 1:
            return [self._driver.run(requests[0])]
        feeds = {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}
        results, first = self._driver.run(feeds), next(iter(feeds))
        ends = itertools.accumulate((len(each[first]) for each in requests), initial=0)
        return [
            {name: result[start:end] for name, result in results.items()}
            for start, end in itertools.pairwise(ends)
        ]


def size_of(value: Any) -> int:
    """About how many bytes a feed or a result has."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(len, value.ravel())) if value.dtype.hasobject else 0)
    if isinstance(value, list):
        return len(value) * size_of(value[0]) if value else 0
    return _MAP_ENTRY_BYTES * len(value) if isinstance(value, dict) else 0


def _output_types(supplier: Supplier) -> dict[str, Type]:
    types = dict(supplier.interface.outputs)
    for name in (name for name, type_ in types.items() if isinstance(type_, UnknownType)):
        dtype, _, boxed = supplier.source.declared_outputs.get(name) or (None, None, None)
        types[name] = boxed or PartialTensorType(F32 if dtype is None else dtype)
    return types
