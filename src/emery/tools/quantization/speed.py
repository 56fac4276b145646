"""Find what each site gains in int8, from the times of a float and a quantized model's steps."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import onnx

from emery.base import tuning
from emery.tools.quantization.sites import Site
from emery.tools.timing import TimedStep


class Gain(NamedTuple):
    """The seconds that quantizing a site saves, and those that its layers take in float."""

    saved: float
    in_float: float

    def falls_short_of(self, fraction: float) -> bool:
        """Whether it measurably fails to save this fraction, which may be negative."""
        return self.saved + tuning.UNMEASURABLE_SECONDS < fraction * self.in_float


def site_gains(
    graph: onnx.GraphProto,
    sites: Collection[Site],
    conversions: Mapping[str, Site],
    float_steps: Sequence[TimedStep],
    int8_steps: Sequence[TimedStep],
) -> dict[Site, Gain]:
    """Charge each step that differs between the two plans to the site that caused the difference.

    `graph` is the float one, and `conversions` are the nodes that quantize and dequantize each
    site's input. A step belongs to the layers in it. One with no layer belongs to the last
    conversion in it, or else to the nearest layer before it, whose epilogue it may have been.
    """
    layers = {layer.name: site for site in sites for layer in site.layers}
    owners = _nearest_sites(graph, layers)
    for step in int8_steps:
        converted = [conversions[name] for name in step.nodes if name in conversions]
        if converted and layers.keys().isdisjoint(step.nodes):
            owners |= dict.fromkeys(step.nodes, converted[-1])
    # Steps that both plans have would only add noise.
    unchanged = {step[:2] for step in float_steps} & {step[:2] for step in int8_steps}
    saved, in_float = defaultdict[Site, float](float), defaultdict[Site, float](float)
    for sign, steps in ((1, float_steps), (-1, int8_steps)):
        for step in (step for step in steps if step[:2] not in unchanged):
            own = {layers[name] for name in step.nodes if name in layers}
            for site in own or [owners[name] for name in step.nodes if name in owners][-1:]:
                share = step.seconds / max(len(own), 1)
                saved[site] += sign * share
                in_float[site] += share if own and sign > 0 else 0
    return {site: Gain(saved[site], in_float[site]) for site in sites}


def _nearest_sites(graph: onnx.GraphProto, layers: Mapping[str, Site]) -> dict[str, Site]:
    """Map each node's name to the site of the latest layer that it depends on."""
    latest: dict[str, tuple[int, Site]] = {}
    owners = {}
    for position, node in enumerate(graph.node):
        name = node.name or next(filter(None, node.output), "")
        before = [latest[item] for item in node.input if item in latest]
        if found := [(position, layers[name])] if name in layers else before:
            nearest = max(found, key=lambda item: item[0])
            latest |= dict.fromkeys(filter(None, node.output), nearest)
            owners[name] = nearest[1]
    return owners
