"""A small file cannot make loading take much time or memory: it is refused, or left to run time."""

import re
import resource

import numpy as np
import pytest
from onnx import numpy_helper

import emery
from emery import functional
from tests.support.net import Net, floats
from tests.support.process import run_python

CASES = {}
_MEMORY_BEYOND_IMPORTS = 2**30
_CPU_SECONDS = 30


def refused(message):
    def define(build):
        CASES[build.__name__] = build, f"LimitError.*{message}"
        return build

    return define


def loads(build):
    CASES[build.__name__] = build, "loaded"
    return build


def again(count, link, x):
    for at in range(count):
        x = link(x, at)
    return x


def ones(net, *shape, dtype=np.float32):
    return net.ConstantOfShape(list(shape), value=numpy_helper.from_array(np.ones(1, dtype)))


def length(net, name):
    return net.Shape(net.input(name, [name + "_length"]))


def sum_with_input(net, *parts):
    return net.Sum(net.input("x", [1]), *(net.ReduceMax(part, keepdims=0) for part in parts))


@refused("33 axes")
def rank(net):
    return again(40, lambda x, _: net.Unsqueeze(x, [0]), net.input("x", [2]))


@refused("131,072")
def stated_length_of_a_shape(net):
    return net.Reshape(net.input("x", [2]), net.input("shape", [2**40], np.int64))


@refused("an axis of")
def doubling_axis(net):
    return again(500, lambda x, _: net.Concat(x, x, axis=0), net.input("x", [2]))


@refused("256 bits")
def doubling_factor(net):
    return again(500, lambda x, _: net.Concat(x, x, axis=0), net.input("x", ["n"]))


@refused("50000 characters")
def squared_symbol(net):
    return again(99, lambda n, _: net.Mul(n, n), length(net, "x"))


@refused("50000 characters")
def doubling_terms(net):
    return again(99, lambda n, at: net.Mul(n, net.Add(length(net, f"x{at}"), [1])), [1])


@refused("50000 characters")
def squared_sum(net):
    total = again(400, lambda n, at: net.Add(n, length(net, f"x{at}")), [0])
    return net.Mul(total, total)


def nested_size(net, depth):
    divisor = length(net, "y")
    return again(depth, lambda n, _: net.Div(net.Add(n, [1]), divisor), length(net, "x"))


@refused("150 deep")
def nested_divisions(net):
    return nested_size(net, 500)


@refused("256 passes")
def loops_that_each_need_two_passes(net):
    def loop(outer, depth):
        body = Net(label=f"level{depth}")
        body.input(f"step{depth}", [], np.int64)
        holds, state = body.input(f"holds{depth}", [], bool), body.input(f"state{depth}", [None])
        longer = body.Concat(state, loop(body, depth - 1) if depth else "x", axis=0)
        return outer.Loop(np.int64(2), None, "x", body=body.graph(holds, longer))

    net.input("x", [1])
    return loop(net, 24)


@loads
def loop_of_constants_without_end(net):
    body = Net(label="body")
    body.input("step", [], np.int64)
    holds, state = body.input("holds", [], bool), body.input("state", [1])
    return net.Loop(None, True, [1.0], body=body.graph(holds, body.Add(state, 1.0)))


@loads
def many_filled_constants(net):
    return sum_with_input(net, *(net.Add(ones(net, 2**24), float(at)) for at in range(100)))


@loads
def many_ranges(net):
    return sum_with_input(net, *(net.Range(float(at), 2.0**23, 1.0) for at in range(40)))


@loads
def many_tiles(net):
    return sum_with_input(net, *(net.Tile(floats(256), [2**16 + at]) for at in range(20)))


@loads
def chain_on_one_large_constant(net):
    return sum_with_input(net, again(300, lambda x, _: net.Neg(x), ones(net, 2**23)))


@loads
def vast_product(net):
    factor = ones(net, 4096, 4096, dtype=np.int32)
    return net.MatMul(factor, factor)


@loads
def vast_convolution(net):
    return net.Conv(ones(net, 1, 1, 2**21), ones(net, 1, 1, 2**20))


@loads
def many_scales_of_one_convolution(net):
    x = net.Conv(net.input("x", [1, 1024, 1]), ones(net, 2048, 1024, 1))
    return again(300, lambda x, _: net.Mul(x, 3.0), x)


@loads
def doubling_indices(net):
    return again(60, lambda x, _: net.NonZero(x), np.ones((4, 4), np.int64))


@loads
def doubling_text(net):
    return again(60, lambda x, _: net.StringConcat(x, x), np.array(["text"], object))


@loads
def elements_of_a_large_table(net):
    table = ones(net, 2**23, dtype=np.int64)
    return net.Sum(*(net.Cast(net.Gather(table, [at]), to=1) for at in range(300)))


@loads
def vast_split_to_sequence(net):
    return net.SplitToSequence(net.input("x", [2**40, 0]), np.int64(1))


def load_under_caps(*names):
    """Only in a process of its own."""
    with open("/proc/self/statm") as sizes:
        most = int(sizes.read().split()[0]) * resource.getpagesize() + _MEMORY_BEYOND_IMPORTS
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    for name in names:
        used = int(resource.getrusage(resource.RUSAGE_SELF).ru_utime)
        resource.setrlimit(resource.RLIMIT_CPU, (used + _CPU_SECONDS, resource.RLIM_INFINITY))
        net = Net()
        try:
            net.load(CASES[name][0](net), threads=1)
            print("loaded")
        except emery.Error as error:
            print(type(error).__name__, str(error)[-200:])


@pytest.fixture(scope="module")
def outcomes():
    source = "from tests.passes.test_limits import load_under_caps; load_under_caps(*sys.argv[1:])"
    printed = run_python(source, *CASES, OPENBLAS_NUM_THREADS="1")
    return dict(zip(CASES, printed.splitlines(), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_under_caps_on_memory_and_time(outcomes, name):
    assert re.match(CASES[name][1], outcomes[name])


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_size_at_the_deepest_nesting_is_worked_out(backend):
    net = Net()
    model = net.load(nested_size(net, 150), backend=backend)
    (size,) = model.run({"x": floats(5), "y": floats(1)}).values()
    assert size.tolist() == [155]


def test_a_vast_count_of_parts_is_refused():
    with pytest.raises(emery.LimitError, match="131,072"):
        functional.split(floats(2), num_outputs=2**40)


def test_what_is_not_folded_is_computed_when_the_model_runs(monkeypatch):
    monkeypatch.setattr("emery.ir.folding_budget.BASE_BYTES", 2**17)
    net = Net()
    constant = again(10, lambda x, _: net.Add(x, 1.0), ones(net, 2**12))
    model = net.load(net.Mul(net.input("x", [1]), constant, out="y"))
    assert [step.name for step in model.steps] == ["Add+" * 7 + "Mul"]
    np.testing.assert_array_equal(model.run({"x": np.float32([2])})["y"], np.full(2**12, 22))


def test_stored_weights_pay_for_their_own_folding(monkeypatch):
    monkeypatch.setattr("emery.ir.folding_budget.BASE_BYTES", 0)
    net = Net()
    constant = again(10, lambda x, _: net.Add(x, 1.0), floats(2**12))
    assert [step.name for step in net.load(net.Mul(net.input("x", [1]), constant)).steps] == ["Mul"]
