"""The Python handle to the generated runtime, and its thread pools. A process has one."""

import ctypes
import threading
from collections.abc import Callable

import numpy as np

from emery.base.dtypes import I64
from emery.base.host import default_threads
from emery.base.locks import after_fork
from emery.executable.abi import pool_words
from emery.executable.code import CodeImage, LoadedCode
from emery.runtime.memory import allocate

# ctypes releases the GIL during a `CFUNCTYPE` call. Size programs are too short to repay that.
_Execute = ctypes.CFUNCTYPE(ctypes.c_int64)
_Start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_Evaluate = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class _ThreadPools(dict[int, ctypes.c_void_p]):
    """The address of the pool for each thread count, which all models share; null for one thread.

    A pool is started when it is first looked up.
    """

    def __init__(self, code: LoadedCode) -> None:
        self._code, self._start = code, _Start(code.addresses["start"])
        self._forget()
        after_fork(self._forget)

    def __missing__(self, threads: int) -> ctypes.c_void_p:
        with self._lock:
            if threads not in self:
                words: np.ndarray = allocate(pool_words(threads) * I64.itemsize).view(I64)
                # Workers outlive the interpreter's clean-up, so what they use is never freed.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((words, self._code)))
                self._start(words.ctypes.data, threads, default_threads())
                self[threads] = ctypes.c_void_p(words.ctypes.data)
        return self[threads]

    def _forget(self) -> None:
        self.clear()
        self[1], self._lock = ctypes.c_void_p(), threading.Lock()


class NativeRuntime:
    """The runtime's code, loaded.

    Attributes:
        execute: the executor. Converting arguments is slow, so each must be of a ctypes type.
        evaluate: the interpreter of size programs.
    """

    def __init__(self, image: CodeImage) -> None:
        self.image, code = image, LoadedCode(image)
        self.execute = _Execute(code.addresses["execute"])
        self.execute.argtypes = None  # type: ignore[assignment]
        self.evaluate = _Evaluate(code.addresses["evaluate"])
        self.pools = _ThreadPools(code)


_loaded: list[NativeRuntime] = []  # Only the first is used, should two threads each load one.


def native_runtime(get_image: Callable[[], CodeImage]) -> NativeRuntime:
    """The process's runtime. The first caller supplies its code, which every executable holds."""
    if not _loaded:
        _loaded.append(NativeRuntime(get_image()))
    return _loaded[0]


def loaded_runtime() -> NativeRuntime | None:
    return _loaded[0] if _loaded else None
