"""Locks that never deadlock a forked child, which lacks the parent's other threads."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from emery.base import host

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
# For `between_forks`: a lock that a fork holds, and by thread a lock that its call holds.
_fork_gate = threading.RLock()
_calls_in_progress: dict[int, threading.RLock] = {}


def fork_safe_lock() -> threading.Lock:
    """Make a lock that is reset to unlocked in a forked child.

    Use it only for data that stays valid if the holder stops at any moment.
    """
    _locks.add(lock := threading.Lock())
    return lock


def fork_blocking_lock() -> threading.RLock:
    """Make a reentrant lock that a fork waits for, so that the child never sees half-done work."""
    lock = threading.RLock()
    host.around_fork(lock.acquire, lock.release)
    return lock


def between_forks(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a fork wait for calls of `function`, which any number of threads may be in at once.

    It must not wait for a `fork_blocking_lock`, since a fork takes those first.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if (thread := threading.get_ident()) in _calls_in_progress:
            return function(*args, **kwargs)
        with (lock := threading.RLock()):
            try:
                with _fork_gate:
                    _calls_in_progress[thread] = lock
                return function(*args, **kwargs)
            finally:
                _calls_in_progress.pop(thread, None)

    return call


def _wait_for_calls() -> None:
    _fork_gate.acquire()
    for lock in list(_calls_in_progress.values()):
        with lock:
            pass


def _reset_locks() -> None:
    for lock in _locks:
        # `release` refuses a lock whose new holder was still waiting for the GIL at the fork.
        lock._at_fork_reinit()  # type: ignore[attr-defined]


host.after_fork(_reset_locks)
# The hooks before a fork run in reverse order, so this follows every `fork_blocking_lock`.
host.around_fork(_wait_for_calls, _fork_gate.release)


class cached_property(Generic[Result]):
    """A `functools.cached_property` that takes no lock.

    Before Python 3.12 the standard one takes a lock, which a fork could leave held.
    """

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, _: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
