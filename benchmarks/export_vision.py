"""Export a seeded detector, segmenter or flow network to ONNX: `export_vision.py NAME OUT`."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import pipeline_inputs
from benchmarks.pipeline_inputs import Feeds
from benchmarks.torchvision_ops import import_torchvision

models = import_torchvision().models

_DETECTIONS = 30
_ANY_SIZE = {2: "height", 3: "width"}


class Recipe(NamedTuple):
    """A network, with the example feeds, dynamic axes and output names to export it with."""

    network: nn.Module
    feeds: Feeds
    dynamic_axes: dict[int, str]
    outputs: tuple[str, ...]


class Wrapper(nn.Module):
    """A network with a function that calls it and finishes its outputs."""

    def __init__(self, network: nn.Module, call: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.network, self.call = network, call

    def forward(self, images: Tensor) -> Any:
        return self.call(images)


def calibrate(network: nn.Module, side: int) -> None:
    """Take batch-norm statistics from crops of the photograph, or activations would vanish."""
    random, crops = np.random.default_rng(0), []
    for size in random.integers(150, 427, 12):
        left, top = random.integers(0, (640 - size, 427 - size))
        crops.append(pipeline_inputs.photograph(side, side, (left, top, left + size, top + size)))
    for module in network.eval().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().reset_running_stats()
            module.momentum = None
    network(torch.from_numpy(np.stack(crops)))
    network.eval()


def detector(network: nn.Module, background_bias: Tensor, feeds: Feeds) -> Recipe:
    """Raise the background's bias until few objects are found, as after training."""
    low, high = -20.0, 60.0
    for _ in range(12):
        background_bias.fill_(middle := (low + high) / 2)
        (found,) = network(torch.from_numpy(feeds["images"]))
        low, high = (middle, high) if len(found["boxes"]) > _DETECTIONS else (low, middle)
    return Recipe(network, feeds, _ANY_SIZE, tuple(found))


def ssdlite(classes: int = 21) -> Recipe:
    network = models.detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=classes, score_thresh=0.05
    )
    calibrate(network, 320)
    layers = [block[-1] for block in network.head.classification_head.module_list]
    bias = torch.zeros(max(layer.out_channels for layer in layers))
    for layer in layers:
        layer.weight *= 3
        layer.bias.data = bias[: layer.out_channels]
    return detector(network, bias[::classes], pipeline_inputs.image(320, 320))


def crowded_ssdlite() -> Recipe:
    """With torchvision's own threshold, each class sends its best 300 boxes to the suppression."""
    network = models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=21)
    calibrate(network, 320)
    return Recipe(
        network, pipeline_inputs.image(320, 320), _ANY_SIZE, ("boxes", "scores", "labels")
    )


def faster_rcnn() -> Recipe:
    network = models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None)
    calibrate(network, 320)
    classifier = network.roi_heads.box_predictor.cls_score
    classifier.weight *= 10
    return detector(network, classifier.bias[0], pipeline_inputs.image(320, 480))


def deeplab() -> Recipe:
    network = models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)
    calibrate(network, 384)
    segmenter = Wrapper(network, lambda images: network(images)["out"].argmax(1))
    return Recipe(segmenter, pipeline_inputs.image(384, 384), _ANY_SIZE, ("classes",))


def rt_detr() -> Recipe:
    import transformers

    backbone = transformers.RTDetrResNetConfig(
        depths=[2, 2, 2, 2],
        hidden_sizes=[64, 128, 256, 512],
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[128, 256, 512],
        hidden_expansion=0.5,
        decoder_layers=3,
        num_labels=80,
        freeze_backbone_batch_norms=False,
    )
    network = transformers.RTDetrForObjectDetection(config)
    for module in network.modules():  # Some start as zeros, which would hide the data's effect.
        if isinstance(module, nn.Linear) and not module.weight.any():
            nn.init.normal_(module.weight, std=0.01)
    calibrate(network, 320)
    both = Wrapper(network, lambda images: network(images).to_tuple()[:2])
    return Recipe(both, pipeline_inputs.image(320, 320), {0: "batch"}, ("logits", "boxes"))


class FlowWarp(nn.Module):
    """Estimate the flow between two frames, and warp the second one's features along it."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.ReLU())
        self.flow = nn.Sequential(
            nn.Conv2d(6, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 2, 3, padding=1)
        )
        self.decode = nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        height, width = first.shape[2:]
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        flow = 20 * self.flow(torch.cat([first, second], 1))
        x = 2 * (columns + flow[:, 0]) / (width - 1) - 1
        y = 2 * (rows + flow[:, 1]) / (height - 1) - 1
        grid = torch.stack([x, y], -1)
        return self.decode(nn.functional.grid_sample(self.encode(second), grid, align_corners=True))


def flow_warp() -> Recipe:
    return Recipe(FlowWarp(), pipeline_inputs.two_frames(), _ANY_SIZE, ("warped",))


def export(recipe: Recipe, path: str) -> None:
    torch.onnx.export(
        recipe.network.eval(),
        tuple(map(torch.from_numpy, recipe.feeds.values())),
        path,
        input_names=list(recipe.feeds),
        output_names=list(recipe.outputs),
        dynamic_axes=dict.fromkeys(recipe.feeds, recipe.dynamic_axes),
        opset_version=17,
        dynamo=False,
    )


def main(name: str, path: str) -> None:
    torch.manual_seed(0)
    recipes = {
        "ssdlite": ssdlite,
        "ssdlite-crowded": crowded_ssdlite,
        "faster-rcnn": faster_rcnn,
        "deeplab": deeplab,
        "rt-detr": rt_detr,
        "flow-warp": flow_warp,
    }
    with torch.no_grad():
        export(recipes[name](), path)


if __name__ == "__main__":
    main(*sys.argv[1:])
