"""Make a plan from a graph."""

import itertools
from collections import Counter

from emery.ir.graph import Graph, Node
from emery.jit.target import PORTABLE, Target
from emery.kernels.elementwise import Elementwise
from emery.ops.spatial import CHANNELS_LAST
from emery.passes.fusion import Group, fuse
from emery.plan import attention, control
from emery.plan.arena import assign_slots
from emery.plan.epilogue import Epilogue, can_inline
from emery.plan.lowering import lowering_of
from emery.plan.schedule import NativeStep, NumpyStep, Plan, Port, Segment, Stage
from emery.plan.steps import Steps


def plan_native(
    graph: Graph, target: Target, precision: str = "f32", writes_outputs: bool = False
) -> Plan:
    """Kernels wherever there are any. The graph and its bodies must have been optimised.

    If it `writes_outputs`, each has a buffer of its own, even one that repeats an input or weight.
    """
    steps = Steps(graph, target, precision)
    _lower_graph(steps, graph)
    return _finish(graph, steps, writes_outputs)


def plan_reference(graph: Graph) -> Plan:
    """Every node as it stands, in NumPy."""
    steps = Steps(graph, PORTABLE)
    for node in graph.nodes:
        steps.begin(node.op.name, [node], [])
        steps.run_in_numpy(node)
    return _finish(graph, steps)


def _takes_epilogue(node: Node) -> bool:
    lowering = lowering_of(node)
    return bool(lowering and lowering.takes_epilogue)


def fused_groups(graph: Graph) -> list[Group]:
    return fuse(graph, can_inline, _takes_epilogue)


def _lower_graph(steps: Steps, graph: Graph) -> None:
    groups = list(steps.repertoire.admitted(fused_groups(graph)))
    for chain in attention.chained(graph, groups):
        nodes = [node for group in chain for node in group.nodes]
        name = "+".join(node.op.name.removesuffix(CHANNELS_LAST) for node in nodes)
        steps.begin(name, nodes, [value for node in nodes for value in node.operands])
        if len(chain) > 1:
            attention.lower(steps, chain)
        else:
            _lower(steps, *chain)


def _lower(steps: Steps, group: Group) -> None:
    results = group.nodes[-1].outputs
    if group.anchor is None:
        formula, operands = Epilogue(steps, group).finish()
        steps.run(Elementwise(results[0].shape, formula), operands)
    elif control.is_native(group.anchor):
        control.lower(steps, group.anchor, _lower_graph)
    elif (lowering := lowering_of(group.anchor)) is None:
        steps.run_in_numpy(group.anchor)
    elif all(value.size == 0 for value in results):
        for value in results:
            steps.clear(steps.result(value))
    elif lowering.takes_epilogue:
        lowering.lower(steps, group.anchor, Epilogue(steps, group))
    else:
        lowering.lower(steps, group.anchor)


def _finish(graph: Graph, steps: Steps, writes_outputs: bool = False) -> Plan:
    outputs: dict[str, Port] = {}
    for name, value in graph.outputs.items():
        steps.begin("Output", [], [value])
        outputs[name] = steps.own_port(value) if writes_outputs else steps.port(value)
    stages: list[Stage] = []
    for _, run in itertools.groupby(steps.steps, type):
        alike = list(run)
        native = [step for step in alike if isinstance(step, NativeStep)]
        stages += [Segment(native)] if native else [s for s in alike if isinstance(s, NumpyStep)]
    stages_using = Counter(buffer for stage in stages for buffer in set(stage.buffers))
    for buffer, count in stages_using.items():
        buffer.exposed |= count > 1 and not buffer.is_constant
    for stage in stages:
        if isinstance(stage, Segment):
            assign_slots(stage)
    return Plan(steps.inputs, stages, outputs, list(graph.requirements))
