"""Protect calls to LLVM from what they cannot survive: interrupts, forks, and a lack of memory."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from emery.base.host import has_address_space_limit, map_anonymous
from emery.base.locks import fork_blocking_lock

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MARGIN_BYTES = 2**25

# llvmlite has one lock of its own, which a fork in mid-call would leave held in the child.
_lock = fork_blocking_lock()


def check_memory_for_llvm(size: int = 0) -> None:
    """Raise `LimitError` unless `size` bytes and a margin can be mapped.

    LLVM aborts the process when an allocation fails, so this asks first for more than it needs.
    """
    map_anonymous(_MARGIN_BYTES + size).close()


def on_llvm_thread(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run `function` off the main thread, which is where signal handlers raise their exceptions.

    An exception inside llvmlite could leave its lock held, or an object with two owners.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        outcomes = queue.SimpleQueue[tuple[Any, BaseException | None]]()

        def work() -> None:
            try:
                with _lock:
                    check_memory_for_llvm()
                    outcomes.put((function(*args, **kwargs), None))
            except BaseException as error:
                outcomes.put((None, error))

        if not (thread := _try_start_thread(work)):
            work()
        result, error = outcomes.get()
        if thread:
            thread.join()
        if error:
            raise error
        return result

    return call


def _try_start_thread(work: Callable[[], None]) -> threading.Thread | None:
    """Start `work` on a new thread, or return None if the calling thread must do it."""
    # A new thread's heap reserves more address space than a limited process may have.
    if has_address_space_limit() or threading.current_thread() is not threading.main_thread():
        return None
    thread = threading.Thread(target=work, name="emery-llvm")
    try:
        thread.start()
    except RuntimeError:  # The system has no more threads, or the interpreter is exiting.
        return None
    return thread
