"""Loading a graph takes work that is linear in its size, and does not recurse for each node."""

import cProfile
import inspect
import sys
from contextlib import contextmanager

import pytest

import emery
from emery.backends.cpu.planner import fused_groups
from emery.base.assumptions import Assumptions
from emery.compiler.input_types import InputTypes
from emery.formats.opening import open_source
from emery.passes import optimize
from tests.support.long_graphs import GRAPH_BUILDERS, long_graph
from tests.support.net import checker, floats


@contextmanager
def recursion_limit(count):
    """Allow only `count` more stack frames."""
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + count)
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


def optimize_and_fuse(graph):
    optimize(graph)
    fused_groups(graph)
    for node in graph.nodes:
        for body in node.bodies.values():
            optimize_and_fuse(body)
    return graph


def profile_passes(name, count):
    """Build and optimize a long graph, and return it with the function calls that took."""
    proto = long_graph(name, count)
    source = open_source(proto.SerializeToString())
    inputs = InputTypes(source, {}, Assumptions(())).speculative
    with recursion_limit(90), cProfile.Profile() as profile:
        graph = optimize_and_fuse(
            source.build(inputs, [output.name for output in proto.graph.output])
        )
    return graph, sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", GRAPH_BUILDERS)
def test_four_times_the_nodes_take_four_times_the_calls(name):
    profile_passes(name, 12)  # What is done once in a process is not counted.
    (_, few), (_, many) = profile_passes(name, 48), profile_passes(name, 192)
    assert many < 4.25 * few


def test_the_origins_of_a_node_are_bounded():
    graph, _ = profile_passes("scaled_convolution", 151)
    assert max(len(node.origins) for node in graph.nodes) == 100


def calls_to_load(name, count):
    contents = long_graph(name, count).SerializeToString()
    with recursion_limit(120), cProfile.Profile() as profile:
        emery.load(contents, threads=1)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", GRAPH_BUILDERS)
@pytest.mark.slow
def test_a_whole_load_is_linear_too(name, monkeypatch):
    monkeypatch.setattr("emery.base.tuning.MAX_ROUTINES_WITH_SCALARS", 0)
    monkeypatch.setattr("emery.base.tuning.MAX_ROUTINES_WITH_SIZES", 0)
    # The second load of the shorter graph would find all its sizes memoized.
    monkeypatch.setattr("emery.base.dim._MAX_MEMOIZED_TEXT_LENGTH", -1)
    calls_to_load(name, 100)
    assert calls_to_load(name, 400) < 4.4 * calls_to_load(name, 100)


@pytest.mark.parametrize("name", ["slices", "reshapes_between_transposes", "elementwise", "pads"])
def test_a_long_chain_gives_the_interpreters_answer(name):
    check = checker(long_graph(name, 1000 if name == "elementwise" else 100), thread_counts=[1])
    check(floats(*(n if isinstance(n, int) else 120 for n in check.model.inputs[0].shape)))
