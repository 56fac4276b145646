"""Emery leaves the Python interpreter as it found it, and works however that is configured."""

import gc
import sys

import numpy as np

from tests.support.net import Net


def test_denormals_are_flushed_only_inside_a_run():
    net = Net()
    model, tiny = net.load(net.Mul(net.input("x", ["n"]), 0.5), threads=2), np.float32(1e-39)
    assert not model(np.full(1_000_000, tiny)).any()
    assert tiny * np.float32(0.5) > 0


def test_a_compile_restores_the_interpreters_settings():
    before, net = (gc.get_threshold(), sys.getswitchinterval()), Net()
    net.load(net.Neg(net.input("x", [1])))
    assert (gc.get_threshold(), sys.getswitchinterval()) == before


def test_the_interpreter_exits_while_a_daemon_thread_runs_a_model(in_subprocess):
    source = """
        import threading
        model, x = emery.load(path, threads=2), rows(3000)
        def forever():
            while True:
                model(x)
        threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.2)
        print("done")
    """
    assert in_subprocess(source) == "done"


def test_the_interpreter_exits_while_a_daemon_thread_compiles(in_subprocess):
    source = """
        import itertools, threading
        from tests.runtime.support import of_width
        loaded = threading.Event()
        def forever():
            for width in itertools.count(300):
                emery.load(of_width(width))
                loaded.set()
        threading.Thread(target=forever, daemon=True).start()
        loaded.wait()
        time.sleep(0.05)
        print("done")
    """
    assert in_subprocess(source) == "done"


def test_a_model_loads_and_runs_while_the_interpreter_exits(in_subprocess):
    source = """
        import atexit
        early = emery.load(path, threads=2)
        atexit.register(lambda: print((emery.load(path)(rows(99)) == early(rows(99))).all()))
    """
    assert in_subprocess(source) == "True"


def test_without_docstrings_or_assertions_and_with_every_warning_an_error(in_subprocess):
    source = """
        from tests.support.families import every_family
        from tests.support.net import Net
        (proto, feeds), net = every_family(), Net()
        folded = net.Add(net.input("x", [1]), net.Div([1.0], net.Sub([1e38], [1e38])))
        import warnings
        warnings.simplefilter("error")
        np.seterr(all="raise")
        for backend in ("native", "reference"):
            emery.load(proto, backend=backend).run(feeds)
            print(net.load(folded, backend=backend)([0.0]), end=" ")
        print(*set(np.geterr().values()))
    """
    assert in_subprocess(source, PYTHONOPTIMIZE="2") == "[inf] [inf] raise"


def test_loading_imports_no_slow_package_and_no_other_engine(in_subprocess):
    source = """
        emery.load(path)(rows(1))
        print(sorted({"onnx", "ml_dtypes", "onnxruntime", "typer", "rich"} & sys.modules.keys()))
        import onnx
        emery.load(onnx.load(path))
    """
    assert in_subprocess(source) == "[]"
