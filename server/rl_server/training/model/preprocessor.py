"""Converts flat observations to a network's inputs: standardised numbers and images, and one-hot indices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_server.config.settings import ModelSettings
from rl_server.training.model.running_mean_std import RunningMeanStd
from rl_shared.packing import Array
from rl_shared.spaces import images
from rl_shared.spaces.layout import Leaf, ObservationLayout


class Preprocessed(NamedTuple):
    """A batch of n observations, split by kind and ready for a body. Any thread may read it."""

    numbers: Tensor
    """[n, numbers]: all continuous and binary values that are not part of an image."""
    choices: Tensor
    """[n, choices]: each discrete value's index in the concatenation of all their one-hot encodings."""
    images: list[Tensor]
    """One tensor [n, channels, height, width] for each image."""


class Image(NamedTuple):
    """The position and layout of one image in a flat observation. Immutable, so any thread may read it."""

    leaf: Leaf
    start: int
    channels_last: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        """The channels, height and width. Stacked frames count as more channels."""
        height, width = self.leaf.shape[-3:-1] if self.channels_last else self.leaf.shape[-2:]
        return self.leaf.size // (height * width), height, width

    def extract(self, observations: Tensor) -> Tensor:
        """Returns this image from `observations` [n, width], as [n, channels, height, width]."""
        pixels = observations[:, self.start : self.start + self.leaf.size].reshape(-1, *self.leaf.shape)
        return (pixels.movedim(-1, -3) if self.channels_last else pixels).reshape(-1, *self.shape)

    def to_space_shape(self, image: Tensor) -> Tensor:
        """Undoes the reordering of `extract`, and returns the shape of the space: [n, *leaf.shape]."""
        if not self.channels_last:
            return image.reshape(-1, *self.leaf.shape)
        *frames, height, width, channels = self.leaf.shape
        return image.reshape(-1, *frames, channels, height, width).movedim(-3, -1)


class Normaliser(nn.Module):
    """Standardises features by a mean and a standard deviation. The actor's thread owns it.

    The statistics are among the actor's weights, so clients receive them in deltas.
    """

    mean: Tensor
    log_std: Tensor
    adapts: Tensor
    """Which features have statistics that follow the observations. The others keep their first values."""

    CLIP = 10.0
    GRID = 1 / 16
    """The statistics are quantised to steps of about this many standard deviations. An unchanged statistic
    costs no bytes in a delta, and a round number costs few."""

    def __init__(self, adapts: Array, mean: float = 0.0, std: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("mean", torch.full(adapts.shape, mean))
        self.register_buffer("log_std", torch.full(adapts.shape, math.log(std)))
        self.register_buffer("adapts", torch.from_numpy(adapts), persistent=False)
        self._clips = bool(adapts.any())

    def forward(self, features: Tensor) -> Tensor:
        # This works in place, because on a batch of images each new tensor costs as much as a convolution.
        scaled = (features - self.mean).mul_(torch.exp(-self.log_std))
        return scaled.clamp_(-self.CLIP, self.CLIP) if self._clips else scaled

    def update_from(self, moments: RunningMeanStd) -> None:
        """Moves each statistic to its quantised running value, if the two are more than one step apart."""
        # Observed values must stay inside the clip, or every sprite on a blank screen would look the same.
        std = moments.std.maximum(moments.max_deviation / (0.9 * self.CLIP))
        mean, std = moments.mean.view_as(self.mean), std.view_as(self.mean)
        for current, running, step in (
            (self.mean, mean, (self.GRID * std).log2().floor().exp2()),
            (self.log_std, std.log(), self.GRID),
        ):
            moved = self.adapts & ((running - current).abs() > step)
            current.copy_(torch.where(moved, (running / step).round() * step, current))


class Preprocessor(nn.Module):
    """Splits observations [n, width] by kind, and standardises them. The actor's thread owns it."""

    offsets: Tensor
    """[choices]: where each discrete value's one-hot encoding starts in the concatenation of all."""

    def __init__(self, layout: ObservationLayout, settings: ModelSettings) -> None:
        super().__init__()
        self.images: list[Image] = []
        self.numbers: list[tuple[Leaf, int]] = []
        self.choices: list[tuple[Leaf, int]] = []
        start = 0
        for leaf in layout.leaves:
            if (channels_last := images.channels_last(leaf, settings.images)) is not None:
                self.images.append(Image(leaf, start, channels_last))
            else:
                (self.numbers if leaf.is_box or leaf.is_binary else self.choices).append((leaf, start))
            start += leaf.size

        counts = np.concatenate([np.zeros(0, np.int64), *(leaf.counts for leaf, _ in self.choices)])
        self.choice_count, self.one_hot_width = len(counts), int(counts.sum())
        self.register_buffer("offsets", torch.from_numpy(counts.cumsum() - counts), persistent=False)
        # Binary features are not standardised, because a rare one would become a very large value.
        adapts = [np.full(x.size, x.is_box and x.dtype != bool) for x, _ in self.numbers]
        number_adapts = np.concatenate([np.zeros(0, bool), *adapts]) & settings.normalise
        self.number_count = len(number_adapts)
        self.scales = nn.ModuleList([Normaliser(number_adapts)] if self.number_count else [])
        for image in self.images:
            per_channel = np.full((image.shape[0], 1, 1), settings.normalise and image.leaf.dtype != bool)
            self.scales.append(Normaliser(per_channel, *_initial_statistics(image.leaf)))

    @property
    def normalisers(self) -> list[Normaliser]:
        return [scale for scale in self.scales if isinstance(scale, Normaliser)]

    def forward(self, observations: Tensor) -> Preprocessed:
        scaled = [scale(raw) for scale, raw in zip(self.scales, self._raw(observations), strict=True)]
        numbers = scaled.pop(0) if self.number_count else observations[:, :0]
        return Preprocessed(numbers, _columns(observations, self.choices).long() + self.offsets, scaled)

    def samples(self, observations: Tensor) -> list[Tensor]:
        """Returns each normaliser's input as [samples, features]. An image's features are its channels."""
        return [raw.movedim(1, -1).flatten(0, -2) for raw in self._raw(observations)]

    def _raw(self, observations: Tensor) -> list[Tensor]:
        numbers = [_columns(observations, self.numbers)] if self.number_count else []
        return numbers + [image.extract(observations) for image in self.images]


def _columns(observations: Tensor, leaves: Sequence[tuple[Leaf, int]]) -> Tensor:
    """Gathers the columns of these leaves, each given with its start. Adjacent leaves share one slice."""
    spans = [[0, 0]]
    for leaf, start in leaves:
        if spans[-1][1] == start:
            spans[-1][1] += leaf.size
        else:
            spans.append([start, start + leaf.size])
    return torch.cat([observations[:, a:b] for a, b in spans if a < b] or [observations[:, :0]], dim=1)


def _initial_statistics(leaf: Leaf) -> tuple[float, float]:
    """Returns the lower bound and the range, which serve as mean and deviation until pixels are observed."""
    low, high = (float(leaf.space.low.min()), float(leaf.space.high.max())) if leaf.is_box else (0.0, 1.0)
    return (low, high - low) if 0 < high - low < 1e5 else (0.0, 1.0)
