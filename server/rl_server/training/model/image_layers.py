"""The built-in layers that turn one image into features."""

import math

import torch
from torch import Tensor, nn

from rl_server.config.settings import ModelSettings

_MAX_FIRST_CELLS, _MAX_STRIDE = 512, 8
"""The first convolution's stride leaves about this many cells, so the time hardly depends on the shape."""
_LARGE_IMAGE_SIDE = 48
_MAX_CELLS = 100
"""Feature maps are halved down to this many cells, so the model's size hardly depends on the image's."""
_MAX_GRID_CELLS = 256
_PATTERNS, POOLED = 16, 32
_COORDINATE_RANGE, _FIRST_SLOPE = 0.45, 0.33
_CELL_GAIN = 0.1


def is_grid(shape: tuple[int, int, int]) -> bool:
    """Whether an image is as small as a board or a map of tiles."""
    return shape[1] * shape[2] <= _MAX_GRID_CELLS


def image_layers(shape: tuple[int, int, int], settings: ModelSettings) -> tuple[nn.Module, int]:
    """Returns the layers for an image of these channels, height and width, and their output width."""
    if settings.pool_grids and is_grid(shape):
        return PooledGrid(*shape), POOLED + math.prod(shape)
    _, height, width = shape
    if settings.has_first_image_layers:
        return _convolutions(*shape, first_stride=4 if min(height, width) >= _LARGE_IMAGE_SIDE else 1)
    stride = min(math.ceil(math.sqrt(height * width / _MAX_FIRST_CELLS)), _MAX_STRIDE, height, width)
    layers, features = _convolutions(*shape, first_stride=stride)
    return ChannelsLast(layers), features


class ChannelsLast(nn.Module):
    """Runs convolutions with the channels last in memory, which is faster. Its network's thread owns it."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, image: Tensor) -> Tensor:
        features: Tensor = self.layers(image.contiguous(memory_format=torch.channels_last))
        return features


class PooledGrid(nn.Module):
    """Says which patterns are on a grid, and where. The thread of its actor or critic owns it.

    Each feature is the maximum, over all cells, of a pattern's strength plus a slope across the grid. So a
    sprite's position becomes a few numbers, and what is learned at one position holds at the others. A dense
    layer on a whole feature map has to learn every position anew.

    The cells themselves are passed on too, since on a board every one counts. They are scaled down, so that
    the network turns to them only for what the pooled features cannot explain.
    """

    coordinates: Tensor
    """[2, cells]"""

    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        self._sides = height, width
        self.patterns = _convolution(channels, _PATTERNS, (3, 3))
        self.pooled = _convolution(_PATTERNS, POOLED, (1, 1))
        self.slopes = nn.Parameter(_FIRST_SLOPE * torch.randn(POOLED, 2))
        axes = [torch.linspace(-_COORDINATE_RANGE, _COORDINATE_RANGE, side) for side in self._sides]
        coordinates = torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1)
        self.register_buffer("coordinates", coordinates, persistent=False)
        # The next layer's first weights shrink with its number of inputs, most of which are cells.
        self.gain = math.sqrt(1 + channels * height * width / POOLED)

    def forward(self, image: Tensor) -> Tensor:
        # With so few channels, a CPU is three times as fast when they come last in memory.
        patterns = self.patterns(image.contiguous(memory_format=torch.channels_last)).relu()
        placed = self.pooled(patterns) + (self.slopes @ self.coordinates).view(-1, *self._sides)
        pooled = nn.functional.max_pool2d(placed, self._sides).flatten(1)
        return self.gain * torch.cat([pooled, _CELL_GAIN * image.flatten(1)], dim=1)


def _convolution(
    inputs: int, outputs: int, kernel: tuple[int, int], strides: tuple[int, int] = (1, 1)
) -> nn.Conv2d:
    """Padding keeps the edges at any image size."""
    layer = nn.Conv2d(inputs, outputs, kernel, strides, padding=(kernel[0] // 2, kernel[1] // 2))
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def _convolutions(channels: int, height: int, width: int, *, first_stride: int) -> tuple[nn.Sequential, int]:
    sides, layers = [height, width], list[nn.Module]()

    def add(outputs: int, strides: tuple[int, int]) -> None:
        nonlocal channels, sides
        kernel = (2 * strides[0] + 1, 2 * strides[1] + 1) if max(strides) > 2 else (3, 3)
        layers.extend((_convolution(channels, outputs, kernel, strides), nn.ReLU(inplace=True)))
        channels, sides = outputs, [math.ceil(n / stride) for n, stride in zip(sides, strides, strict=True)]

    add(16, (first_stride, first_stride))
    while math.prod(sides) > _MAX_CELLS:
        add(32, (2 if sides[0] > 4 else 1, 2 if sides[1] > 4 else 1))
    add(32, (1, 1))
    return nn.Sequential(*layers, nn.Flatten()), channels * math.prod(sides)
