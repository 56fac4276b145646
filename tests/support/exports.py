"""Export a model, build a C program on it, and call that as Python calls a model."""

import contextlib
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import tensor_dtype_to_np_dtype

from emery.api.load import open_model
from emery.base import dim
from emery.codegen.target import host_targets
from emery.export import Form, export_model, named_target
from emery.export.library.records import Status

STRICT = ("-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror")
VALGRIND = (
    *("valgrind", "-q", "--error-exitcode=9", "--fair-sched=yes"),
    *("--leak-check=full", "--show-leak-kinds=all", "--errors-for-leak-kinds=all"),
)
_RUN, _FLUSH, _RESET, _FORK, _SWITCH = (bytes([number]) for number in range(5))


def installed(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    return program


def needs_host(target):
    if target not in host_targets():
        pytest.skip(f"this CPU lacks {target}")


def emulator(architecture, cpu):
    is_foreign = architecture != platform.machine()
    libraries = ["-L", f"/usr/{architecture}-linux-gnu"] * is_foreign
    return installed(f"qemu-{architecture}"), "-cpu", cpu, *libraries


def compiler(target="host"):
    architecture = named_target(target).architecture
    return installed(
        "cc" if architecture == platform.machine() else f"{architecture}-linux-gnu-gcc"
    )


def export(
    source, folder, name="net", target="host", stream=None, carry=None, any_sizes=False, **options
):
    model = open_model(source, **options, target=named_target(target))
    shapes = (type_.shape for type_ in model._driver.types.shared.values())
    sizes = dict.fromkeys(dim.symbols_of(size for shape in shapes for size in shape), 8)
    return export_model(model, name, folder, Form(stream, carry, any_sizes), sizes)


def build(folder, source, *rest, target="host"):
    program = folder / Path(source).stem
    line = [
        compiler(target),
        *STRICT,
        f"-I{folder}",
        source,
        *rest,
        "-lm",
        "-pthread",
        "-o",
        program,
    ]
    subprocess.run(line, check=True)
    return program


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status.name}: {message}")


class Export:
    """`start` runs the driver, behind a `launcher` such as an emulator."""

    def __init__(self, source, folder, target="host", **options):
        compiler(target)
        export(source, folder, target=target, **options)
        self.folder, self.weights = folder, folder / "net.weights"
        has_state = options.get("stream") or options.get("carry") is not None
        driver, defined = Path(__file__).with_name("driver.c"), ["-DHAS_STATE"] * bool(has_state)
        self._program = build(folder, driver, folder / "net.o", *defined, target=target)

    @contextlib.contextmanager
    def start(self, threads=2, launcher=(), weights=None, offset=None):
        line = [*launcher, self._program, weights or self.weights, str(threads)]
        line += [str(offset)] * (offset is not None)
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                yield Driver(process)
            finally:
                process.stdin.close()
                assert process.wait(60) == 0


class Driver:
    """`inputs` and `outputs` are what the library lists: a dtype and a shape for each name."""

    def __init__(self, process):
        self._process, self.pid = process, process.pid
        self.inputs, self.outputs = self._listed(), self._listed()
        self._check()

    def run(self, feeds):
        """A feed that is a tuple is a shape, with no data."""
        request = [_RUN]
        for feed in map(feeds.__getitem__, self.inputs):
            shape, data = (feed, b"") if isinstance(feed, tuple) else (feed.shape, feed.tobytes())
            request += np.array([len(shape), *shape, len(data)], np.int64).tobytes(), data
        return self._results(b"".join(request))

    push = run

    def flush(self):
        return self._results(_FLUSH)

    def reset(self):
        self._check(_RESET)

    def fork(self):
        self._check(_FORK)

    def switch(self):
        """To the other of a context and its last fork."""
        self._process.stdin.write(_SWITCH)

    def _take(self):
        (length,) = struct.unpack("q", self._process.stdout.read(8))
        return self._process.stdout.read(length)

    def _listed(self):
        listed = {}
        while numbers := np.frombuffer(self._take(), np.int64).tolist():
            dtype, (_, itemsize, _, *shape) = tensor_dtype_to_np_dtype(numbers[0]), numbers
            assert itemsize == dtype.itemsize
            listed[self._take().decode()] = dtype, shape
        return listed

    def _check(self, request=b""):
        self._process.stdin.write(request)
        self._process.stdin.flush()
        status, message = Status(*struct.unpack("i", self._take())), self._take()
        if status or message:
            raise Failure(status, message.decode(errors="replace"))

    def _results(self, request):
        self._check(request)
        results = {}
        for name, (dtype, _) in self.outputs.items():
            shape, data = np.frombuffer(self._take(), np.int64), np.frombuffer(self._take(), dtype)
            results[name] = data.reshape(shape) if data.size == shape.prod() else data
        return results


def assert_same_bits(results, expected):
    """Outputs that Python leaves out of a stream's call must be empty."""
    assert [name for name in results if name in expected] == list(expected)
    assert [name for name in results if name not in expected and results[name].size] == []
    for name, wanted in expected.items():
        np.testing.assert_array_equal(results[name], wanted, strict=True)
        assert results[name].tobytes() == wanted.tobytes()
