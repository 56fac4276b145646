"""Export one PyTorch model to ONNX: `export_pytorch.py NAME OUT`.

A name ending in `-dynamo` uses PyTorch's newer exporter, which emits a different graph.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers


class Recipe(NamedTuple):
    """A network, with the example feeds, dynamic axes and output to export it with."""

    network: Any
    feeds: dict[str, Any]
    dynamic_axes: dict[int, str]
    output: str


class OneOutput(torch.nn.Module):
    """A wrapper that takes a network's feeds by position, and returns only the chosen output."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.network, self.names, self.output = recipe.network, list(recipe.feeds), recipe.output

    def forward(self, *feeds: Any) -> Any:
        return self.network(**dict(zip(self.names, feeds, strict=True)))[self.output]


def image_classifier(network: Any) -> Recipe:
    return Recipe(network, {"pixel_values": torch.randn(2, 3, 224, 224)}, {0: "batch"}, "logits")


def resnet(depth: int) -> Recipe:
    return image_classifier(
        transformers.ResNetForImageClassification.from_pretrained(f"microsoft/resnet-{depth}")
    )


def mobilenetv2() -> Recipe:
    config = transformers.MobileNetV2Config(num_labels=1001, initializer_range=0.1)
    network = transformers.MobileNetV2ForImageClassification(config).train()
    # Seeded weights need real batch-norm statistics, or activations vanish layer by layer.
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        network(torch.randn(8, 3, 224, 224))
    return image_classifier(network)


def bert() -> Recipe:
    network = transformers.BertModel.from_pretrained("google-bert/bert-base-uncased")
    mask = torch.ones(2, 16, dtype=torch.int64)
    mask[1, 12:] = 0
    feeds = {
        "input_ids": torch.randint(1000, 2000, (2, 16)),
        "attention_mask": mask,
        "token_type_ids": torch.zeros(2, 16, dtype=torch.int64),
    }
    return Recipe(network, feeds, {0: "batch", 1: "length"}, "last_hidden_state")


def main(name: str, path: str) -> None:
    torch.manual_seed(0)
    recipes: dict[str, Callable[[], Recipe]] = {
        "resnet18": partial(resnet, 18),
        "resnet50": partial(resnet, 50),
        "mobilenetv2": mobilenetv2,
        "bert": bert,
    }
    recipe = recipes[name.removesuffix("-dynamo")]()
    options: dict[str, Any]
    if name.endswith("-dynamo"):
        shapes = (tuple(recipe.dynamic_axes for _ in recipe.feeds),)
        options = {"dynamo": True, "dynamic_shapes": shapes, "external_data": False}
    else:
        axes = dict.fromkeys(recipe.feeds, recipe.dynamic_axes)
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(
        OneOutput(recipe).eval(),
        tuple(recipe.feeds.values()),
        path,
        input_names=list(recipe.feeds),
        output_names=[recipe.output],
        **options,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
