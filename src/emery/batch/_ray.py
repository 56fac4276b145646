"""Run a job on Ray Data."""

import logging
import os
from collections.abc import Generator, Iterator
from typing import Any

import pyarrow as pa

from emery.base.errors import BackendError, Error
from emery.base.host import default_threads
from emery.batch._datasets import Rows
from emery.batch._job import Job

_MAX_TASKS, _MIN_BATCHES_PER_TASK = 1024, 4
_BLOCK_BYTES, _LOCAL_STORE_BYTES = 2**23, 2**28


def run_on_ray(
    job: Job, address: str | None, workers: int | None
) -> Generator[pa.Table, None, None]:
    """Run a job on Ray, yielding results in row order.

    Without an address, a local Ray is started for the duration of the job.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if not address:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Listen on loopback only.
    try:
        import ray.data
    except ImportError:
        raise BackendError("--ray needs the extra `ray`: pip install 'ray[data]'") from None
    threads = job.arguments["threads"] or 1
    local: dict[str, Any] = {
        "num_cpus": threads * (workers or max(default_threads() // threads, 1)),
        "include_dashboard": False,
        "object_store_memory": _LOCAL_STORE_BYTES,
    }
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        ray.init(address or "local", **quiet, **({} if address else local))
    except Exception as error:  # Each way of connecting raises a different class.
        raise BackendError(f"cannot start or reach Ray: {error}") from None
    try:
        capacity = sum(int(node["Resources"].get("CPU", 0)) // threads for node in ray.nodes())
        if not capacity:
            raise BackendError(f"no node of the cluster has {threads} CPUs for a worker")
        yield from _run_tasks(job, min(workers or capacity, capacity), threads)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        raise cause if isinstance(cause, Error) else BackendError(f"Ray failed: {cause}") from None
    finally:
        ray.shutdown()


def _run_tasks(job: Job, workers: int, threads: int) -> Iterator[pa.Table]:
    """Split the parts into tasks, and run them on a pool of actors."""
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    context.target_max_block_size = _BLOCK_BYTES
    lengths, batch_size = job.rows.lengths, job.arguments["batch_size"]
    rows_per_task = batch_size * max(
        sum(lengths) // (batch_size * _MAX_TASKS), _MIN_BATCHES_PER_TASK
    )
    tasks = [
        {"part": part, "start": start, "end": min(start + rows_per_task, length)}
        for part, length in enumerate(lengths)
        for start in range(0, length, rows_per_task)
    ]
    if not tasks:
        return
    results = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
        _Worker,
        fn_constructor_args=(job.rows, job.arguments | {"threads": threads}),
        batch_size=1,
        num_cpus=threads,
        compute=ray.data.ActorPoolStrategy(size=workers),
    )
    yield from results.iter_batches(batch_size=None, batch_format="pyarrow")


class _Worker:
    """A Ray actor that reads its own rows, so that no read task waits for the actors' CPUs.

    A part can only be read from its start, so the reader is kept from one task to the next.
    """

    def __init__(self, rows: Rows, arguments: dict[str, Any]) -> None:
        self._rows, self._batch_size = rows, arguments["batch_size"]
        self._predictor = rows.predictor_class(**arguments)
        self._part, self._position = -1, 0
        self._batches: Iterator[pa.Table] = iter(())

    def __call__(self, task: dict[str, Any]) -> Iterator[pa.Table]:
        part, start, end = (task[key].item() for key in ("part", "start", "end"))
        if part != self._part or start < self._position:
            self._part, self._position = part, 0
            self._batches = self._rows.read(part, self._batch_size)
        buffered, size = [], 0
        while self._position < end:
            batch = next(self._batches)
            wanted = batch[max(start - self._position, 0) : end - self._position]
            self._position += len(batch)
            if len(wanted):
                buffered.append(self._predictor(wanted))
                size += buffered[-1].nbytes
            if self._position >= end or size > _BLOCK_BYTES:
                yield pa.concat_tables(buffered).combine_chunks()
                buffered, size = [], 0
