"""Export one network with both of PyTorch's exporters: `export_architectures.py NAME FOLDER`.

It runs in the benchmark's export environment, and saves feeds of two sizes beside the models.
Small networks have their published weights; the others have seeded random ones.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from torch import nn
from torch.nn import functional


class PositionalWrapper(nn.Module):
    """Gives a transformers model positional inputs and a tuple of the chosen outputs."""

    def __init__(self, network, inputs, outputs, **options):
        super().__init__()
        self.network, self.inputs, self.outputs, self.options = network, inputs, outputs, options

    def forward(self, *feeds):
        results = self.network(**dict(zip(self.inputs, feeds, strict=True)), **self.options)
        return tuple(results[name] for name in self.outputs)


class Tagger(nn.Module):
    """A recurrent sequence tagger."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(500, 48)
        self.lstm = nn.LSTM(48, 64, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(128, 40, batch_first=True)
        self.tags = nn.Linear(40, 9)

    def forward(self, *feeds):
        states, last = self.gru(self.lstm(self.embedding(feeds[0]))[0])
        return self.tags(states).log_softmax(-1), last


class UNet(nn.Module):
    """A small U-Net that uses several kinds of normalization and upsampling."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect")
        self.down = nn.Sequential(nn.Conv2d(16, 32, 3, 2, 1), nn.GroupNorm(8, 32), nn.SiLU())
        self.deep = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(32, 128, 3, padding=1), nn.PReLU())
        self.up = nn.Sequential(nn.ConvTranspose2d(64, 16, 4, 2, 1), nn.InstanceNorm2d(16))
        self.last = nn.Conv2d(32, 2, 1)

    def forward(self, *feeds):
        fine = self.first(feeds[0])
        coarse = self.down(fine)
        deep = functional.interpolate(
            functional.pixel_shuffle(self.deep(coarse), 2), coarse.shape[2:]
        )
        upsampled = functional.interpolate(self.up(torch.cat([coarse, deep], 1)), fine.shape[2:])
        scores = self.last(torch.cat([fine, upsampled], 1))
        return (functional.interpolate(scores, scale_factor=1.5, mode="bilinear"),)


def images(*sizes):
    return [[torch.randn(batch, 3, height, width)] for batch, height, width in sizes]


def token_ids(batch, length, vocabulary_size=500):
    return torch.randint(5, vocabulary_size, (batch, length))


def small_resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 64, 128], "depths": [1] * 4}
    return hf.ResNetConfig(**sizes, out_indices=[2, 3, 4])


def detr():
    backbone = {"backbone_config": small_resnet(), "backbone": None, "use_timm_backbone": False}
    config = hf.DetrConfig(
        **backbone, use_pretrained_backbone=False, encoder_layers=2, decoder_layers=2
    )
    network = PositionalWrapper(
        hf.DetrForObjectDetection(config), ["pixel_values"], ["logits", "pred_boxes"]
    )
    return network, images((2, 128, 160), (1, 192, 96))


def whisper():
    network = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    # The older exporter cannot trace the construction of the causal mask, so it is fed.
    inputs = ["input_features", "decoder_input_ids", "decoder_attention_mask"]
    feeds = [
        [
            torch.randn(n, 80, 3000) / 3,
            token_ids(n, length),
            torch.full((n, 1, length, length), -1e9).triu(1),
        ]
        for n, length in ((2, 5), (1, 9))
    ]
    return PositionalWrapper(network, inputs, ["logits"], use_cache=False), feeds


def wav2vec2():
    network = hf.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h", num_hidden_layers=3)
    return PositionalWrapper(network, ["input_values"], ["logits"]), [
        [torch.randn(2, 8000)],
        [torch.randn(1, 12345)],
    ]


def t5():
    network = hf.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    wrapped = PositionalWrapper(
        network, ["input_ids", "decoder_input_ids"], ["logits"], use_cache=False
    )
    return wrapped, [[token_ids(2, 12), token_ids(2, 5)], [token_ids(3, 31), token_ids(3, 8)]]


def vit():
    config = hf.ViTConfig(hidden_size=96, num_hidden_layers=2, intermediate_size=192)
    network = PositionalWrapper(
        hf.ViTModel(config), ["pixel_values"], ["last_hidden_state"], interpolate_pos_encoding=True
    )
    return network, images((2, 96, 128), (1, 160, 64))


def swin():
    config = hf.SwinConfig(image_size=112, embed_dim=24, depths=[2, 2], num_heads=[3, 6])
    network = PositionalWrapper(hf.SwinModel(config), ["pixel_values"], ["pooler_output"])
    return network, images((2, 112, 112), (3, 112, 112))


def segformer():
    network = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=5))
    return PositionalWrapper(network, ["pixel_values"], ["logits"]), images(
        (2, 128, 160), (1, 96, 192)
    )


def unet():
    return UNet(), images((2, 32, 48), (1, 56, 24))


def tagger():
    # PyTorch's newer exporter unrolls time, so only the batch differs.
    return Tagger(), [[token_ids(2, 11)], [token_ids(5, 11)]]


def export(name, folder):
    """Export the network that the function `name` returns along with its two sets of feeds."""
    torch.manual_seed(0)
    network, feeds = globals()[name]()
    names = [f"input{i}" for i in range(len(feeds[0]))]
    dynamic_axes = [
        [axis for axis in range(a.dim()) if a.shape[axis] != b.shape[axis]]
        for a, b in zip(*feeds, strict=True)
    ]
    for i, tensors in enumerate(feeds):
        np.savez(
            folder / f"feeds{i}.npz", **{n: x.numpy() for n, x in zip(names, tensors, strict=True)}
        )
    axis_names = {
        n: {axis: f"{n}_{axis}" for axis in axes}
        for n, axes in zip(names, dynamic_axes, strict=True)
    }
    shapes = (tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in dynamic_axes),)
    for exporter, options in {
        "script": {"dynamo": False, "dynamic_axes": axis_names, "opset_version": 17},
        "dynamo": {"dynamo": True, "dynamic_shapes": shapes},
    }.items():
        path = folder / f"{exporter}.onnx"
        torch.onnx.export(network.eval(), tuple(feeds[0]), path, input_names=names, **options)


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(exist_ok=True)
    export(sys.argv[1], Path(sys.argv[2]))
