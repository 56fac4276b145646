"""Run a job on Ray Data."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from emery.api.model import Model
from emery.base.errors import BackendError, Error
from emery.base.extras import missing_extra
from emery.base.host import default_threads
from emery.batch._job import Job

_MAX_TASKS, _MIN_PARTS_PER_TASK = 1024, 2
_STDERR = 2
_BLOCK_BYTES, _LOCAL_STORE_BYTES = 2**23, 2**28


def run_on_ray(
    job: Job,
    first: int,
    open_model: Callable[..., Model],
    threads: int,
    address: str | None,
    workers: int | None,
) -> Generator[bytes, None, None]:
    """Run a job on Ray, yielding its parts in order from number `first` on.

    Each worker calls `open_model` with its `threads`. Without an address, a local Ray is started
    for the duration of the job.
    """
    if first == job.part_count:
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # It dumps stacks on SIGTERM.
    warnings.filterwarnings("ignore", module=r"ray\.")
    if not address:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Listen on loopback only.
    try:
        with _discarding_stderr():
            import ray.data
    except ImportError:
        raise missing_extra("ray", "--ray") from None
    local: dict[str, Any] = {
        "num_cpus": threads * (workers or max(default_threads() // threads, 1)),
        "include_dashboard": False,
        "object_store_memory": _LOCAL_STORE_BYTES,
    }
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        with _discarding_stderr():
            ray.init(address or "local", **quiet, **({} if address else local))
    except Exception as error:  # Each way of connecting raises a different class.
        raise BackendError(f"cannot start or reach Ray: {error}") from None
    try:
        capacity = sum(int(node["Resources"].get("CPU", 0)) // threads for node in ray.nodes())
        if not capacity:
            raise BackendError(f"no node of the cluster has {threads} CPUs for a worker")
        yield from _run_tasks(job, first, open_model, min(workers or capacity, capacity), threads)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        raise cause if isinstance(cause, Error) else BackendError(f"Ray failed: {cause}") from None
    finally:
        ray.shutdown()


@contextmanager
def _discarding_stderr() -> Iterator[None]:
    """Ray's native code announces its log level there, and no setting stops it."""
    sys.stderr.flush()
    original = os.dup(_STDERR)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)


def _run_tasks(
    job: Job, first: int, open_model: Callable[..., Model], workers: int, threads: int
) -> Iterator[bytes]:
    """Split the parts into tasks, and run them on a pool of actors."""
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    context.target_max_block_size = _BLOCK_BYTES
    count = job.part_count
    step = max((count - first) // _MAX_TASKS, _MIN_PARTS_PER_TASK)
    tasks = [{"first": n, "end": min(n + step, count)} for n in range(first, count, step)]
    arguments = job.dataset, job.options, job.batch_size, job.is_whole
    results = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
        _Worker,
        fn_constructor_args=(open_model, threads, *arguments),
        batch_size=1,
        num_cpus=threads,
        compute=ray.data.ActorPoolStrategy(size=min(workers, len(tasks))),
    )
    for block in results.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from pa.table(block)["part"].to_pylist()


class _Worker:
    """A Ray actor that reads its own rows, so that no read task waits for the actors' CPUs."""

    def __init__(self, open_model: Callable[..., Model], threads: int, *arguments: Any) -> None:
        self._job = Job(open_model(threads=threads), *arguments)

    def __call__(self, task: dict[str, Any]) -> Iterator[pa.Table]:
        for part in self._job.run(task["first"].item(), task["end"].item()):
            yield pa.table({"part": pa.array([part], pa.large_binary())})
