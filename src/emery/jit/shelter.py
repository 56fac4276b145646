"""Keep calls to LLVM from what they cannot survive: interrupts, forks, and a lack of memory."""

import functools
import os
import queue
import resource
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from emery.base.capacity import reserve

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SPARE_BYTES = 2**25

# llvmlite has one lock of its own, which a fork in mid-call would leave held in the child.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def check_room(size: int = 0) -> None:
    """LLVM ends the process when it is refused memory, so ask first for more than it will need."""
    reserve(_SPARE_BYTES + size).close()


def sheltered(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run `function` off the main thread, which is where signal handlers raise their exceptions.

    One that struck inside llvmlite could leave its lock held, or an object with two owners.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        outcomes = queue.SimpleQueue[tuple[Any, BaseException | None]]()

        def work() -> None:
            try:
                with _lock:
                    check_room()
                    outcomes.put((function(*args, **kwargs), None))
            except BaseException as error:
                outcomes.put((None, error))

        if not (thread := _started_aside(work)):
            work()
        result, error = outcomes.get()
        if thread:
            thread.join()
        if error:
            raise error
        return result

    return call


def _started_aside(work: Callable[[], None]) -> threading.Thread | None:
    # A new thread's heap reserves more address space than a limited process may have.
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if is_limited or threading.current_thread() is not threading.main_thread():
        return None
    thread = threading.Thread(target=work, name="emery-llvm")
    try:
        thread.start()
    except RuntimeError:  # The system has no more threads, or the interpreter is exiting.
        return None
    return thread
