"""The threads on which partitions execute.

oneDNN keeps a record for each thread that executed a compiled partition. If the thread exits while
that partition is being destroyed, both free the record and the process crashes. `join` returns
before the thread's cleanup has run, so this race is common. Hence partitions execute only on
threads that never exit.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue

from emery.base.locks import after_fork
from emery.onednn._library import library

_idle: list[SimpleQueue] = []  # The inbox of each persistent thread that has no work.
after_fork(_idle.clear)


def run_on_persistent_thread(work: Callable[[], None]) -> None:
    """Run `work` on a thread that never exits, with the caller's number of OpenMP threads.

    The main thread runs it itself. The pool grows to the maximum number of concurrent callers.
    """
    if threading.current_thread() is threading.main_thread():
        return work()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        # Not an executor, whose threads end with the main thread while others may still call.
        threading.Thread(target=_serve, args=(inbox,), name="emery-onednn", daemon=True).start()
    done: Future[None] = Future()
    inbox.put((work, _openmp_threads(), done))
    try:
        return done.result()
    finally:
        _idle.append(inbox)


@contextmanager
def limit_openmp_threads(threads: int | None) -> Iterator[None]:
    """Set the calling thread's number of OpenMP threads for the duration of the block."""
    previous = _openmp_threads()
    if previous is None:
        yield
        return
    library().omp_set_num_threads(threads)
    try:
        yield
    finally:
        library().omp_set_num_threads(previous)


def _openmp_threads() -> int | None:
    """The calling thread's number of OpenMP threads, or None if oneDNN does not use OpenMP."""
    has_openmp = hasattr(library(), "omp_get_max_threads")
    return library().omp_get_max_threads() if has_openmp else None


def _serve(inbox: SimpleQueue) -> None:
    while True:
        _run_job(*inbox.get())


def _run_job(work: Callable[[], None], threads: int | None, done: Future[None]) -> None:
    try:
        with limit_openmp_threads(threads):
            work()
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(None)
