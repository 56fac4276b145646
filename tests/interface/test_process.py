"""Living in someone else's process."""

import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import emery
from emery.api import analysis
from emery.runtime.cpus import default_threads
from tests.support.net import Net, floats
from tests.support.process import run_python

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SETUP = """
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

def rows(count):
    return np.random.default_rng(count).standard_normal((count, 256), np.float32)
"""


def layers(count=6):
    net = Net()
    x = net.input("x", ["n", 256])
    for seed in range(count):
        x = net.Tanh(net.MatMul(x, floats(256, 256, seed=seed) / 16))
    return net.model(x)


@pytest.fixture
def in_process(tmp_path):
    onnx.save(layers(), tmp_path / "model.onnx")

    def run(source):
        script = f"path = sys.argv[1]\n{SETUP}\n{textwrap.dedent(source)}"
        return run_python(script, tmp_path / "model.onnx", OPENBLAS_NUM_THREADS="1")

    return run


def test_calls_from_many_threads_give_the_serial_results():
    models = [emery.load(layers(count), threads=2) for count in (2, 3)]
    jobs = [(models[i % 2], floats(1 + i % 37 * 3, 256)) for i in range(600)]
    serial = [model(x) for model, x in jobs]
    with ThreadPoolExecutor(8) as pool:
        for result, expected in zip(
            pool.map(lambda job: job[0](job[1]), jobs), serial, strict=True
        ):
            np.testing.assert_array_equal(result, expected)


def test_loads_and_new_variants_from_many_threads():
    shared, x = emery.load(layers(12)), floats(5, 256)

    def agrees(layer):
        name = f"Tanh{2 * layer + 1}:0"
        return (shared.run({"x": x}, [name])[name] == emery.load(layers(layer + 1))(x)).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, [*range(12)] * 2))


@only_linux
def test_a_forked_child_runs_with_threads(in_process):
    source = """
        model, x = emery.load(path, threads=3), rows(200)
        expected = model(x)
        for _ in range(3):
            if (child := os.fork()) == 0:
                right = all((m(x) == expected).all() for m in (model, emery.load(path, threads=3)))
                os._exit(0 if right and len(os.listdir("/proc/self/task")) == 3 else 1)
            assert (model(-x) == -expected).all()
            print(os.waitpid(child, 0)[1], end="")
    """
    assert in_process(source) == "000"


@only_linux
def test_more_threads_than_allowed_cpus(in_process):
    source = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        x = rows(100)
        expected = emery.load(path)(x)
        print(len(os.listdir("/proc/self/task")))
        crowded = emery.load(path, threads=8)
        assert all((crowded(x) == expected).all() for _ in range(200))
    """
    assert in_process(source) == "1"


def test_idle_workers_sleep(in_process):
    source = """
        model = emery.load(path, threads=4)
        model(rows(500))
        before = time.process_time()
        time.sleep(1)
        print(time.process_time() - before)
    """
    assert float(in_process(source)) < 0.01


@only_linux
def test_memory_is_flat_over_new_shapes_and_loads(in_process):
    source = """
        import gc
        model, x = emery.load(path), rows(1500)
        def churn(sizes, loads):
            for count in sizes:
                model(x[:count])
            for _ in range(loads):
                emery.load(path)(x[:9])
            gc.collect()
            return resident()
        before = churn(range(1500, 1200, -1), 10)
        print(churn(range(1, 1200), 60) - before)
    """
    assert int(in_process(source)) < 4e6


@only_linux
def test_a_large_calls_memory_is_given_back(in_process):
    source = """
        model, x = emery.load(path), rows(50_000)
        model(x)
        after_large = resident()
        model(x[:1])
        print(after_large - resident())
    """
    assert int(in_process(source)) > 90e6


def test_the_arena_is_as_large_as_the_sizes_need():
    model = emery.load(layers(), threads=1)
    for count in (1, 37, 1000):
        two_buffers = 2 * count * 256 * 4
        assert two_buffers <= analysis.arena_bytes(model, {"n": count}) <= two_buffers + 1024


def test_denormals_are_flushed_inside_and_only_inside():
    net = Net()
    model, tiny = net.load(net.Mul(net.input("x", ["n"]), 0.5), threads=2), np.float32(1e-39)
    assert not model(np.full(1_000_000, tiny)).any()
    assert tiny * np.float32(0.5) > 0


def test_the_interpreter_exits_while_a_daemon_thread_runs_a_model(in_process):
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
    assert in_process(source) == "done"


def test_loading_imports_no_slow_package_and_no_other_engine(in_process):
    source = """
        emery.load(path)(rows(1))
        print(sorted({"onnx", "ml_dtypes", "onnxruntime", "typer", "rich"} & sys.modules.keys()))
        import onnx
        emery.load(onnx.load(path))
    """
    assert in_process(source) == "[]"


@pytest.mark.parametrize(
    ("files", "omp", "expected"),
    [
        ({}, "", 16),
        ({}, "3,1", 3),
        ({}, "many", 16),
        ({}, "0", 16),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, "", 3),
        ({"cpu.max": "50000 100000"}, "8", 1),
        (
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            "",
            4,
        ),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, "", 16),
    ],
)
def test_the_default_thread_count(tmp_path, monkeypatch, files, omp, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {
        "proc/self/cgroup": "4:cpu,cpuacct:/x\n3:memory:/\n0::/a/b",
        **files,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    assert default_threads(tmp_path) == expected
