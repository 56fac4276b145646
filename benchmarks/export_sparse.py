"""Export a seeded recommender or graph network to ONNX: `export_sparse.py NAME OUT`.

A name ending in `-dynamo` uses PyTorch's newer exporter.
"""

import itertools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import pipeline_inputs
from benchmarks.pipeline_inputs import (
    DENSE_FEATURES,
    EMBEDDING_ROWS,
    EMBEDDING_TABLES,
    NODE_FEATURES,
    Feeds,
)


def perceptron(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


class Dlrm(nn.Module):
    """Bags of embeddings and an MLP's output, whose pairwise products go to a second MLP."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(EMBEDDING_ROWS, width, mode="sum") for _ in range(EMBEDDING_TABLES)
        )
        for bag in self.bags:
            nn.init.normal_(bag.weight, std=0.1)
        vectors = EMBEDDING_TABLES + 1
        self.register_buffer("pairs", torch.tril_indices(vectors, vectors, -1))
        self.bottom = perceptron(DENSE_FEATURES, 256, 128, width)
        self.top = perceptron(width + self.pairs.shape[1], 256, 128, 1)

    def forward(self, dense: Tensor, *sparse: Tensor) -> Tensor:
        x = self.bottom(dense).relu()
        pooled = [bag(*sparse[2 * n : 2 * n + 2]) for n, bag in enumerate(self.bags)]
        vectors = torch.stack([x, *pooled], 1)
        products = torch.bmm(vectors, vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, products], 1)).sigmoid()


class GraphNet(nn.Module):
    """Three rounds in which each node sums the messages from its neighbors."""

    def __init__(self, width: int = NODE_FEATURES) -> None:
        super().__init__()
        self.messages = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.updates = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(3))
        self.classifier = nn.Linear(width, 7)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        for message, update in zip(self.messages, self.updates, strict=True):
            sent = message(nodes)[edges[0]]
            received = torch.zeros_like(nodes).scatter_add(
                0, edges[1, :, None].expand_as(sent), sent
            )
            nodes = update(torch.cat([nodes, received], 1)).relu()
        return self.classifier(nodes)


def export(
    network: nn.Module, feeds: Feeds, axes: dict[str, dict[int, str]], path: str, dynamo: bool
) -> None:
    examples = tuple(map(torch.from_numpy, feeds.values()))
    options: dict[str, Any] = {"dynamic_axes": axes, "opset_version": 17}
    if dynamo:
        shapes = torch.export.ShapesCollection()
        for name, example in zip(feeds, examples, strict=True):
            shapes[example] = dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": shapes, "external_data": False}
    names = {"input_names": list(feeds), "output_names": ["scores"]}
    torch.onnx.export(network.eval(), examples, path, dynamo=dynamo, **names, **options)


def main(name: str, path: str) -> None:
    torch.manual_seed(0)
    if name.startswith("dlrm"):
        network, feeds = Dlrm(), pipeline_inputs.clicks(4)
        axes = {key: {0: key + "_count" if "indices" in key else "batch"} for key in feeds}
    else:
        network, feeds = GraphNet(), pipeline_inputs.graph(10, 30)
        axes = {"nodes": {0: "node_count"}, "edges": {1: "edge_count"}}
    export(network, feeds, axes, path, name.endswith("-dynamo"))


if __name__ == "__main__":
    main(*sys.argv[1:])
