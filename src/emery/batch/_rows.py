"""Run rows through a model: together where its graph proves them independent, or else singly."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from emery.api.model import Model, driver_of, supplier_of
from emery.base import dim, tuning
from emery.base.errors import DimensionMismatchError, Error, ModelError
from emery.base.types import MapOf, SequenceOf, TensorType, Type
from emery.batch._cells import Failures, record_failure
from emery.batch._feeder import Chunk, Group


class CallResults(NamedTuple):
    """The outputs of one call. Each is an array, or a list of maps, with an item for each row."""

    rows: np.ndarray
    outputs: dict[str, Any]


class Outcome(NamedTuple):
    """The results of the rows that ran, and the errors of the others."""

    results: list[CallResults]
    failures: Failures


def fills_whole_inputs(model: Model, chunk: Chunk) -> bool:
    """Whether most rows fill the inputs' first axis by themselves, as a photo's channels may.

    A cell of numbers never does so on an axis that is dynamic, and proved to be a batch.
    """
    is_dynamic = not any(item.shape and isinstance(item.shape[0], int) for item in model.inputs)
    if is_dynamic and not chunk.has_files and not supplier_of(model).row_analysis.obstacle:
        return False
    votes = 0
    for rows, feeds in (group for group in chunk.groups if group.feeds):
        leading = max(feeds.values(), key=np.ndim)  # Others may be parameters, with no batch axis.
        votes += -len(rows) if leading.shape[1:2] in ((), (1,)) else len(rows)
    return votes > 0


class RowRunner:
    """Runs a model on rows. With `is_whole`, each row fills the inputs' first axis by itself.

    Attributes:
        row_types: the types of one row's results.
        is_batched: whether rows share calls.
        obstacle: why the rows of a model with a batch axis are run singly, if they are.
    """

    def __init__(self, model: Model, batch_size: int | None, is_whole: bool) -> None:
        self._model = model
        signature, analysis = driver_of(model).default.signature, supplier_of(model).row_analysis
        inputs, outputs = signature.input_types, signature.output_types
        tensors = [*inputs.values(), *(t for t in outputs.values() if not _is_map_sequence(t))]
        first = None if is_whole else _batch_size_of(tensors)
        self._has_batch_axis = first is not None
        self._static_size = first if isinstance(first, int) else 1
        self.obstacle = analysis.obstacle if first not in (None, 1) else None
        by_default = max(tuning.BATCH_TENSOR_BYTES // analysis.row_bytes, tuning.MIN_BATCH_ROWS)
        self.is_batched = first not in (None, 1) and not self.obstacle
        if not self.is_batched:
            self._rows_per_call = 1
        elif isinstance(first, int):
            self._rows_per_call = first
        else:
            self._rows_per_call = batch_size or min(by_default, tuning.MAX_BATCH_ROWS)
        # An output's first axis is split into rows if it counts them. Even where the inputs share
        # no batch axis, a row is fed as a batch of one to those that have axes for it.
        input_rows = next((t.shape[0] for t in inputs.values() if len(t.shape) > 1), 1)
        row_counts = [1] if is_whole else [1, input_rows, first]
        self._split_outputs = {
            name
            for name, t in outputs.items()
            if _is_map_sequence(t) or (t.shape and t.shape[0] in row_counts)
        }
        self.row_types = {n: _row_type(n, t, n in self._split_outputs) for n, t in outputs.items()}

    def compile(self) -> None:
        driver_of(self._model).default.compile()

    def run(self, chunk: Chunk, outcome: Outcome) -> None:
        """Run a chunk's rows, and add what comes of each to `outcome`."""
        if chunk.groups:
            self.compile()  # So that no row is blamed for a failure.
        for batch in self.batches(chunk, outcome.failures):
            self._run_isolating_errors(batch, outcome)

    def batches(self, chunk: Chunk, failures: Failures) -> Iterator[Group]:
        """Yield the rows of each call, and add those that cannot be run to `failures`."""
        failures |= chunk.failures
        for group in chunk.groups:
            shapes = {name: x.shape[1:] for name, x in group.feeds.items() if self._has_batch_axis}
            if name := next((name for name, shape in shapes.items() if shape[0] != 1), None):
                cause = f"input {name!r} gets shape {list(shapes[name])}, which is not one row"
                record_failure(failures, group.rows, DimensionMismatchError(cause))
                continue
            for start in range(0, len(group.rows), self._rows_per_call):
                yield _slice(group, slice(start, start + self._rows_per_call))

    def feeds_of(self, batch: Group) -> dict[str, np.ndarray]:
        """Return a call's feeds. A static batch is filled up with copies of the last row."""
        if not self._has_batch_axis:
            return {name: x[0, ...] for name, x in batch.feeds.items()}
        if (count := len(batch.rows)) >= self._static_size:
            return {name: x[:, 0] for name, x in batch.feeds.items()}
        positions = np.minimum(np.arange(self._static_size), count - 1)
        return {name: x[positions, 0] for name, x in batch.feeds.items()}

    def _run_isolating_errors(self, batch: Group, outcome: Outcome) -> None:
        """Run a batch. If it fails, bisect it until each bad row is isolated."""
        try:
            outcome.results.append(self._run_batch(batch))
            return
        except Error as error:
            if len(batch.rows) == 1:
                record_failure(outcome.failures, batch.rows, error.with_traceback(None))
                return
        half = len(batch.rows) // 2
        for part in (slice(half), slice(half, None)):
            self._run_isolating_errors(_slice(batch, part), outcome)

    def _run_batch(self, batch: Group) -> CallResults:
        outputs, count = self._model.run(self.feeds_of(batch)), len(batch.rows)
        for name, result in outputs.items():
            if name not in self._split_outputs:
                outputs[name] = result[None]
            elif len(result) == (fed := max(count, self._static_size)):
                outputs[name] = result[:count]
            else:
                raise DimensionMismatchError(
                    f"output {name!r} has {len(result)} rows, for {fed} of input"
                )
        return CallResults(batch.rows, outputs)


def _slice(group: Group, part: slice) -> Group:
    return Group(group.rows[part], {name: x[part] for name, x in group.feeds.items()})


def _batch_size_of(types: Sequence[Type]) -> dim.Size | None:
    """Return the first size that all the types share, unless its symbol is on another axis too."""
    first_sizes = {type_.shape[0] if type_.shape else None for type_ in types}
    if len(first_sizes) != 1 or not (first := first_sizes.pop()):
        return None
    inner_symbols = dim.symbols_of(size for type_ in types for size in type_.shape[1:])
    is_symbol = dim.symbol_name(first) and str(first) not in inner_symbols
    return first if is_symbol or isinstance(first, int) else None


def _is_map_sequence(type_: Type) -> bool:
    """Check for a sequence of maps, one per row, as scikit-learn's classifiers return."""
    return isinstance(type_, SequenceOf) and isinstance(type_.item, MapOf)


def _row_type(name: str, type_: Type, is_split: bool) -> TensorType | MapOf:
    """Return the type of one row of an output. Raise if no column can hold it."""
    if isinstance(type_, SequenceOf) and isinstance(type_.item, MapOf):
        return type_.item
    if not isinstance(type_, TensorType) or type_.dtype.kind == "c":
        raise ModelError(f"output {name!r} is {type_}, which no column holds; choose other outputs")
    return TensorType(type_.dtype, type_.shape[1:] if is_split else type_.shape)
