"""The threads on which partitions execute.

oneDNN keeps a record for each thread that executed a compiled partition. If the thread ends
while that partition is destroyed, both free the record and the process crashes. `join` returns
before a thread has come so far, so the two often meet. Hence only threads that never end execute.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue

from emery.onednn._library import library

_idle: list[SimpleQueue] = []  # The inbox of each lasting thread that has no work.
os.register_at_fork(after_in_child=_idle.clear)


def run_on_lasting_thread(work: Callable[[], None]) -> None:
    """With the caller's OpenMP count. There are as many such threads as callers ever overlapped."""
    if threading.current_thread() is threading.main_thread():
        return work()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        # Not an executor, whose threads end with the main thread while others may still call.
        threading.Thread(target=_serve, args=(inbox,), name="emery-onednn", daemon=True).start()
    done: Future[None] = Future()
    inbox.put((work, _openmp_count(), done))
    try:
        return done.result()
    finally:
        _idle.append(inbox)


@contextmanager
def openmp_limited_to(threads: int | None) -> Iterator[None]:
    """Set this thread's OpenMP count."""
    before = _openmp_count()
    if before is None:
        yield
        return
    library().omp_set_num_threads(threads)
    try:
        yield
    finally:
        library().omp_set_num_threads(before)


def _openmp_count() -> int | None:
    """None if oneDNN was built with another threading library."""
    has_openmp = hasattr(library(), "omp_get_max_threads")
    return library().omp_get_max_threads() if has_openmp else None


def _serve(inbox: SimpleQueue) -> None:
    while True:
        _perform(*inbox.get())


def _perform(work: Callable[[], None], threads: int | None, done: Future[None]) -> None:
    try:
        with openmp_limited_to(threads):
            work()
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(None)
