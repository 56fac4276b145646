"""Loops that append to a scan output, or scatter into a carried tensor."""

from functools import partial

import numpy as np
import onnx

from benchmarks.cases import Feeds
from tests.support.net import Net, floats


def _body(carried_shape: tuple[int, ...]) -> Net:
    body = Net(label="body_")
    body.input("trip", [], np.int64)
    body.input("goes_on", [], bool)
    body.input("carried", carried_shape)
    return body


def scan_output(trips: int, width: int, is_counted: bool) -> tuple[onnx.ModelProto, Feeds]:
    """Unless the loop is counted, its body decides when it ends."""
    net, body = Net(), _body((width,))
    x, count = net.input("x", [width]), net.input("count", [], np.int64)
    row = body.Add(body.Mul("carried", 0.5), x)
    goes_on = body.Identity("goes_on") if is_counted else body.Less(body.Add("trip", 1), count)
    graph = body.graph(goes_on, row, body.Relu(row))
    _, rows = net.Loop(count if is_counted else None, True, x, body=graph, outputs=2)
    return net.model(rows), {"x": floats(width), "count": np.array(trips)}


def scatter_rows(trips: int, height: int, width: int) -> tuple[onnx.ModelProto, Feeds]:
    net, body = Net(), _body((height, width))
    table, rows = net.input("table", [height, width]), net.input("rows", ["n", 1, width])
    places = net.input("places", ["n", 1, 1], np.int64)
    updated = body.ScatterND("carried", body.Gather(places, "trip"), body.Gather(rows, "trip"))
    graph = body.graph(body.Identity("goes_on"), updated)
    result = net.Loop(net.Gather(net.Shape(rows), 0), True, table, body=graph)
    return net.model(result), {
        "table": floats(height, width),
        "rows": floats(trips, 1, width),
        "places": np.random.default_rng(0).integers(0, height, (trips, 1, 1)),
    }


CASES = {
    f"Loop, scan output of {trips}×{width}, trip count {kind}": partial(
        scan_output, trips, width, kind == "known"
    )
    for trips, width in [(10, 8), (1000, 8), (200, 16384)]
    for kind in ("known", "unknown")
} | {
    f"Loop, {trips} scatters into {height}×{width}": partial(scatter_rows, trips, height, width)
    for trips, height, width in [(10, 16, 8), (200, 2048, 128)]
}
