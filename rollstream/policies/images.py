"""The usual network for pixel observations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollstream.common.spaces import Leaf

_SMALLEST_IMAGE = 36  # what the three convolutions need


def is_pixels(leaf: Leaf) -> bool:
    return leaf.dtype == np.uint8 and sum(size >= _SMALLEST_IMAGE for size in leaf.shape) >= 2


def is_image(leaf: Leaf) -> bool:
    """Whether `NatureCNN` takes it."""
    return len(leaf.shape) == 3 and is_pixels(leaf)


class NatureCNN(nn.Module):
    """From `[rows, *shape]` bytes, with the channels first or last, to `[rows, width]` floats."""

    width = 512

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.channels_last = shape[2] < shape[0]
        shape = (shape[2], *shape[:2]) if self.channels_last else shape
        self.layers = nn.Sequential()
        for inputs, outputs, size, stride in ((shape[0], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
            self.layers += nn.Sequential(nn.Conv2d(inputs, outputs, size, stride), nn.ReLU())
        features = self.layers(torch.zeros(1, *shape)).numel()
        self.layers += nn.Sequential(nn.Flatten(), nn.Linear(features, self.width), nn.ReLU())

    def forward(self, image: Tensor) -> Any:
        return self.layers((image.permute(0, 3, 1, 2) if self.channels_last else image) / 255)
