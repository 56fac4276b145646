"""The executor's code and the thread pools, of which this process has one set."""

import ctypes
import functools
import os
import signal
import threading

import numpy as np

from emery.base.dtypes import I64
from emery.jit.compiler import Library
from emery.jit.target import host_targets
from emery.runtime.executor_code import Word, executor_routines, pool_words
from emery.runtime.memory import allocate

# After a step, idle workers spin for this long in all before they sleep.
_SPIN_BUDGET_NANOSECONDS = 3_000_000
_LONGEST_SPIN_NANOSECONDS = 500_000

_Execute = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4, ctypes.c_int64)


class Executor:
    def __init__(self) -> None:
        target = host_targets()["portable"]
        routines = executor_routines(target)
        self._library = Library(routines, target)
        self._library.keep_forever()
        # ctypes releases the GIL for the length of the call.
        self.execute = _Execute(self._library.addresses[routines.execute])
        self._worker = self._library.addresses[routines.worker]
        self._forget_pools()
        os.register_at_fork(after_in_child=self._forget_pools)

    def pool(self, threads: int) -> int:
        """The address of the pool of that size, which all models share, or 0 for one thread."""
        if threads not in self._pools:
            with self._lock:
                if threads not in self._pools:
                    self._pools[threads] = self._start_pool(threads)
        return self._pools[threads]

    def _forget_pools(self) -> None:
        self._pools = {1: 0}
        self._lock = threading.Lock()

    def _start_pool(self, threads: int) -> int:
        words: np.ndarray = allocate(pool_words(threads) * I64.itemsize).view(I64)
        # Workers outlive the interpreter's clean-up, so their memory is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(words))
        words[Word.THREADS] = threads
        spin = _SPIN_BUDGET_NANOSECONDS // (threads - 1)
        words[Word.SPIN_NANOSECONDS] = min(spin, _LONGEST_SPIN_NANOSECONDS)

        def pointer(word: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(words[word:].ctypes.data)

        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(pointer(Word.MUTEX), None)
        libc.pthread_cond_init(pointer(Word.CONDITION), None)
        # Workers inherit this mask, which leaves signals to Python's own threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            # If a thread cannot start, the others take its tasks.
            for _ in range(threads - 1):
                handle, body = ctypes.c_void_p(), ctypes.c_void_p(self._worker)
                libc.pthread_create(ctypes.byref(handle), None, body, pointer(0))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return words.ctypes.data


@functools.cache
def executor() -> Executor:
    return Executor()
