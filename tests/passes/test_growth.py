"""Loading a graph takes work in step with its size, and does not recurse."""

import cProfile
import inspect
import sys
from contextlib import contextmanager

import pytest

import emery
from emery.backends.cpu.planner import fused_groups
from emery.compiler.assumptions import Assumptions
from emery.compiler.input_types import InputTypes
from emery.formats.opening import open_onnx
from emery.passes import optimize
from tests.support.long_graphs import SHAPES, long_graph
from tests.support.net import checker, floats


@contextmanager
def few_frames(count):
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + count)
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


def prepare(graph):
    optimize(graph)
    fused_groups(graph)
    for node in graph.nodes:
        for body in node.bodies.values():
            prepare(body)
    return graph


def prepared(name, count):
    """The graph, and how many calls it took."""
    proto = long_graph(name, count)
    source = open_onnx(proto.SerializeToString())
    inputs = InputTypes(source, {}, Assumptions(())).shared
    with few_frames(90), cProfile.Profile() as profile:
        graph = prepare(source.build(inputs, [output.name for output in proto.graph.output]))
    return graph, sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", SHAPES)
def test_four_times_the_nodes_take_four_times_the_calls(name):
    prepared(name, 12)  # What is done once in a process is not counted.
    (_, few), (_, many) = prepared(name, 48), prepared(name, 192)
    assert many < 4.25 * few


def test_the_names_of_absorbed_nodes_do_not_pile_up():
    graph, _ = prepared("scaled_convolution", 151)
    assert max(len(node.origins) for node in graph.nodes) == 100


def calls_to_load(name, count):
    contents = long_graph(name, count).SerializeToString()
    with few_frames(120), cProfile.Profile() as profile:
        emery.load(contents, threads=1)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", SHAPES)
def test_the_same_holds_for_a_whole_load(name, monkeypatch):
    monkeypatch.setattr("emery.backends.cpu.kernel_cache.MOST_ROUTINES_WITH_SCALARS", 0)
    monkeypatch.setattr("emery.backends.cpu.kernel_cache.MOST_ROUTINES_WITH_SIZES", 0)
    calls_to_load(name, 100)
    assert calls_to_load(name, 400) < 4.4 * calls_to_load(name, 100)


@pytest.mark.parametrize("name", ["slices", "reshapes_between_transposes", "elementwise", "pads"])
def test_a_long_chain_gives_the_interpreters_answer(name):
    check = checker(long_graph(name, 1000 if name == "elementwise" else 100), thread_counts=[1])
    check(floats(*(n if isinstance(n, int) else 120 for n in check.model.inputs[0].shape)))
