"""Locks that never deadlock a forked child, which lacks the parent's other threads."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from emery.base import host

Result = TypeVar("Result")

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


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


def _reset_locks() -> None:
    for lock in _locks:
        # `release` refuses a lock whose new holder was still waiting for the GIL at the fork.
        lock._at_fork_reinit()  # type: ignore[attr-defined]


host.after_fork(_reset_locks)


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
