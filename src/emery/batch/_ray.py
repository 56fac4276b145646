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

_MOST_TASKS, _LEAST_BATCHES_IN_A_TASK = 1024, 4
_BLOCK_BYTES, _LOCAL_STORE_BYTES = 2**23, 2**28


def on_ray(job: Job, address: str | None, workers: int | None) -> Generator[pa.Table, None, None]:
    """In the rows' order. Without an address, a local Ray runs for as long as the job does."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if not address:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # It keeps to loopback.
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
    except Exception as error:  # Each way of connecting fails in its own manner.
        raise BackendError(f"cannot start or reach Ray: {error}") from None
    try:
        room = sum(int(node["Resources"].get("CPU", 0)) // threads for node in ray.nodes())
        if not room:
            raise BackendError(f"no node of the cluster has {threads} CPUs for a worker")
        yield from _results(job, min(workers or room, room), threads)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        raise cause if isinstance(cause, Error) else BackendError(f"Ray failed: {cause}") from None
    finally:
        ray.shutdown()


def _results(job: Job, workers: int, threads: int) -> Iterator[pa.Table]:
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order, context.target_max_block_size = True, _BLOCK_BYTES
    lengths, batch_size = job.rows.lengths, job.arguments["batch_size"]
    span = batch_size * max(sum(lengths) // (batch_size * _MOST_TASKS), _LEAST_BATCHES_IN_A_TASK)
    tasks = [
        {"part": part, "start": start, "end": min(start + span, length)}
        for part, length in enumerate(lengths)
        for start in range(0, length, span)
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
    """It reads its own rows, so no other task waits for a CPU that the workers hold.

    A part can only be read from its start, so the reading goes on from one task to the next.
    """

    def __init__(self, rows: Rows, arguments: dict[str, Any]) -> None:
        self._rows, self._batch_size = rows, arguments["batch_size"]
        self._predictor = rows.predictor(**arguments)
        self._part, self._position = -1, 0
        self._batches: Iterator[pa.Table] = iter(())

    def __call__(self, task: dict[str, Any]) -> Iterator[pa.Table]:
        part, start, end = (task[key].item() for key in ("part", "start", "end"))
        if part != self._part or start < self._position:
            self._part, self._position = part, 0
            self._batches = self._rows.read(part, self._batch_size)
        held, size = [], 0
        while self._position < end:
            batch = next(self._batches)
            wanted = batch[max(start - self._position, 0) : end - self._position]
            self._position += len(batch)
            if len(wanted):
                held.append(self._predictor(wanted))
                size += held[-1].nbytes
            if self._position >= end or size > _BLOCK_BYTES:
                yield pa.concat_tables(held).combine_chunks()
                held, size = [], 0
