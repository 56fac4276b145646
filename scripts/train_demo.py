"""Train the network that `emery demo` ships, and write it with its held-out samples.

Needs `pip install torch onnx scikit-learn`. The data is scikit-learn's copy of the UCI set
"Optical Recognition of Handwritten Digits"; see src/emery/cli/demo_data/NOTICE.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

DESTINATION = Path(__file__).parent.parent / "src/emery/cli/demo_data"
EPOCHS, BATCH = 40, 64
MAX_PIXEL = 16


def block(in_channels: int, out_channels: int) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class Network(nn.Module):
    """A small residual CNN that maps 8x8 images to ten logits."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(block(1, 16), block(16, 32), nn.MaxPool2d(2))
        self.residual = block(32, 32)
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 4 * 4, 10))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features = self.stem(pixels / MAX_PIXEL)
        return self.head(features + self.residual(features))


def train(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    network = Network()
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return network


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    pixels = digits.images[:, None].astype(np.uint8)
    training, held_out, training_labels, held_out_labels = train_test_split(
        pixels, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    images = torch.tensor(training, dtype=torch.float32)
    classifier = nn.Sequential(train(images, torch.tensor(training_labels)), nn.Softmax(1)).eval()
    torch.onnx.export(
        classifier,
        (images[:2],),
        DESTINATION / "digits.onnx",
        input_names=["pixels"],
        output_names=["probabilities"],
        dynamic_axes={"pixels": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    labels = held_out_labels.astype(np.uint8)
    np.savez_compressed(DESTINATION / "held_out.npz", pixels=held_out, labels=labels)


if __name__ == "__main__":
    main()
