"""Ctrl-C ends what would take minutes, and spoils nothing."""

import numpy as np
import pytest

import emery
from emery.runtime import executor, executor_code
from tests.support.families import every_family
from tests.support.net import Net, floats

_INTERRUPTING = """
import signal
from tests.runtime.support import of_width
from tests.support.net import Net, floats

signal.signal(signal.SIGALRM, signal.default_int_handler)

def is_stopped(work, after=0.3):
    try:
        signal.setitimer(signal.ITIMER_REAL, after)
        work()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        return True
    return False

net = Net()
"""


@pytest.mark.parametrize("way", ["run", "bound"])
@pytest.mark.parametrize(("steps", "taps"), [(1, 2**21), (3000, 2**10)], ids=["one step", "many"])
def test_a_long_run(in_process, way, steps, taps):
    """Left alone, it would outlast the time that its process is given."""
    source = f"""
x = net.input("x", [1, 16, "n"])
for _ in range({steps}):
    x = net.MaxPool(x, kernel_shape=[{taps} + 1], pads=[{taps} // 2] * 2)
model, x = net.load(x, threads=2), np.ones((1, 16, 2**20), np.float32)
run = model.bind({{"x": x.shape}}).run if {way == "bound"} else lambda: model(x)
print(is_stopped(run), is_stopped(run), model(x[..., :5]).sum())
"""
    assert in_process(_INTERRUPTING + source) == "True True 80.0"


def test_a_loop_that_python_runs(in_process):
    source = """
body = Net(label="body")
body.input("step", [], np.int64)
holds, state = body.input("holds", [], bool), body.input("state", [None])
graph = body.graph(holds, body.Unique(body.Neg(state)))
model = net.load(net.Loop(net.input("most", [], np.int64), None, [1.0], body=graph))
print(is_stopped(lambda: model(2**62)), model(3))
"""
    assert in_process(_INTERRUPTING + source) == "True [-1.]"


def test_a_compile_at_any_moment(in_process, tmp_path):
    source = """
import random
from concurrent.futures import ThreadPoolExecutor
def load(*widths):
    return all(np.allclose(emery.load(of_width(n))([[1, 2, 3]]), 1 / n) for n in widths)
load(2)
chance, firsts = random.Random(0), range(3, 6000, 100)
print(sum(is_stopped(lambda: load(*range(n, n + 99)), chance.uniform(1e-3, 0.1)) for n in firsts))
with ThreadPoolExecutor(1) as pool:
    print(pool.submit(load, *range(3, 9)).result(), load(103, 203))
"""
    printed = in_process(_INTERRUPTING + source, EMERY_CACHE_DIR=str(tmp_path / "cache"))
    assert printed.split() == ["60", "True", "True"]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_run_that_pauses_after_every_slice_of_a_step_gives_the_same(monkeypatch, threads):
    proto, feeds = every_family()
    net = Net()
    tall = net.model(net.Softmax(net.MatMul(net.input("x", ["n", 40]), floats(40, 70))))
    cases = [(proto, feeds), (tall, {"x": floats(5000, 40)})]
    expected = [emery.load(proto, threads=threads).run(feeds) for proto, feeds in cases]
    for name, value in {"_SLICE_CYCLES": 1, "_UNTIMED_CYCLES": 0, "_LONGEST_RUN": -1}.items():
        monkeypatch.setattr(executor_code, name, value)
    pausing, positions = executor.Executor(), []
    execute = pausing.execute
    pausing.execute = lambda *arguments: positions.append(arguments[-1]) or execute(*arguments)
    monkeypatch.setattr("emery.runtime.segment.executor", lambda: pausing)
    results = [emery.load(proto, threads=threads).run(feeds) for proto, feeds in cases]
    np.testing.assert_equal(results, expected)
    assert max(positions) > 1000
