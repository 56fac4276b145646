"""The Python handle to the native executor and its thread pools. A process has one."""

import ctypes
import functools
import threading

import numpy as np

from emery.base import host
from emery.base.dtypes import I64
from emery.base.target import host_targets
from emery.codegen.jit_library import JitLibrary
from emery.runtime.executor_code import execute_routine
from emery.runtime.memory import allocate
from emery.runtime.thread_pool_code import pool_words, start_routine

_Execute = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4, ctypes.c_int64)
_Start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


class Executor:
    """Links the executor's code, and starts a thread pool for each thread count on demand."""

    def __init__(self) -> None:
        target = host_targets()["portable"]
        execute, start = execute_routine(target), start_routine(target)
        self._library = JitLibrary([execute, start], target)
        # ctypes releases the GIL for the length of the call.
        self.execute = _Execute(self._library.addresses[execute])
        self._start = _Start(self._library.addresses[start])
        self._forget_pools()
        host.after_fork(self._forget_pools)

    def pool(self, threads: int) -> int:
        """The address of the thread pool of this size, which all models share; 0 for one thread."""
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
        self._start(words.ctypes.data, threads)
        return words.ctypes.data


@functools.cache
def executor() -> Executor:
    """The process's executor, created on first use."""
    return Executor()
