"""The Python handle to the generated runtime, and its thread pools. A process has one."""

import ctypes
import threading
from collections.abc import Callable

import numpy as np

from emery.base.dtypes import I64
from emery.base.locks import after_fork
from emery.executable.abi import pool_words
from emery.executable.code import CodeImage, LoadedCode
from emery.runtime.memory import allocate

# ctypes releases the GIL during a `CFUNCTYPE` call. Size programs are too short to repay that.
_Execute = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4, ctypes.c_int64)
_Start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_Evaluate = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class NativeRuntime:
    """Loads the runtime's code, and starts a thread pool for each thread count on demand."""

    def __init__(self, image: CodeImage) -> None:
        self.image, self._code = image, LoadedCode(image)
        self.execute = _Execute(self._code.addresses["execute"])
        self.evaluate = _Evaluate(self._code.addresses["evaluate"])
        self._start = _Start(self._code.addresses["start"])
        self._forget_pools()
        after_fork(self._forget_pools)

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
        # Workers outlive the interpreter's clean-up, so their memory and code are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((words, self._code)))
        self._start(words.ctypes.data, threads)
        return words.ctypes.data


_loaded: list[NativeRuntime] = []  # Only the first is used, should two threads each load one.


def native_runtime(get_image: Callable[[], CodeImage]) -> NativeRuntime:
    """The process's runtime. The first caller supplies its code, which every executable holds."""
    if not _loaded:
        _loaded.append(NativeRuntime(get_image()))
    return _loaded[0]


def loaded_runtime() -> NativeRuntime | None:
    return _loaded[0] if _loaded else None
