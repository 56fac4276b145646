"""The contracts between kernels, the plan builder and the runtime."""

import itertools

import numpy as np
import pytest

from emery.api.model import driver_of
from emery.backends.cpu.kernels.control_flow import JumpUnless
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.backends.cpu.splitting import even_split
from emery.backends.cpu.strip_mining import in_strips
from emery.base.assumptions import Assumptions
from emery.compiler.input_types import InputTypes
from emery.formats.opening import open_source
from emery.runtime.memory import align_up
from tests.support.net import Net, checker, floats


def builder_and_node(target):
    """A builder for a graph of one node, and that node."""
    net = Net()
    proto = net.model(net.Neg(net.input("x", [4])))
    source = open_source(proto.SerializeToString())
    inputs = InputTypes(source, {}, Assumptions(())).speculative
    graph = source.build(inputs, [output.name for output in proto.graph.output])
    return PlanBuilder(graph, target), graph.nodes[0]


@pytest.mark.parametrize("count", [0, 2])
def test_a_kernel_must_be_given_the_operands_that_it_declares(target, count):
    builder, _ = builder_and_node(target)
    with pytest.raises(AssertionError, match=f"JumpUnless takes 1 operands, not {count}"):
        builder.add_kernel(JumpUnless(1), [builder.constant(np.array(True))] * count)


def test_a_numpy_step_cannot_run_in_strips(target):
    builder, node = builder_and_node(target)
    builder.begin_group("Neg", [node], [])
    with (
        pytest.raises(AssertionError, match="NumPy step Neg"),
        in_strips(builder, (4,), (2,), 0, ""),
    ):
        builder.add_numpy_step(node)


def test_a_loop_whose_jump_distances_are_arguments(monkeypatch):
    """The buffers that a loop keeps alive must not displace the sizes in its kernels' arguments."""
    monkeypatch.setattr("emery.base.tuning.MAX_ROUTINES_WITH_SIZES", 0)
    net, body = Net(), Net(label="body")
    x = net.input("x", ["n"])
    body.input("iteration", [], np.int64)
    condition, state = body.input("condition", [], bool), body.input("state", None)
    graph = body.graph(body.Identity(condition), body.Add(body.Tanh(state), x))
    y = net.Loop(net.input("trip_count", [], np.int64), np.array(True), x, body=graph)
    check = checker(net.model(net.Neg(y)))
    for trip_count in (3, 1, 0):
        check(floats(5), np.array(trip_count))


def test_the_weights_of_consecutive_gemms_are_adjacent():
    """A GEMM prefetches past the end of its weights, where it expects those of the next one."""
    net = Net()
    y = net.input("x", ["n", 40])
    for seed, (k, n) in enumerate(itertools.pairwise([40, 70, 33, 90])):
        y = net.Relu(net.MatMul(y, floats(k, n, seed=seed)))
    program = driver_of(net.load(y)).default.program
    weights = program.constants
    assert len(weights) == 3
    for first, second in itertools.pairwise(weights):
        assert second.ctypes.data == first.ctypes.data + align_up(first.nbytes)


def test_even_split():
    splits = [even_split(*case) for case in [(0, 8), (8, 8), (9, 8), (17, 8), (3, 0)]]
    assert splits == [(0, 0), (1, 8), (2, 5), (3, 6), (3, 1)]
