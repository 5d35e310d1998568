"""Converts flat observations to a network's inputs: standardised numbers and images, and indices."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_server.config.settings import ModelSettings
from rl_server.training.model.running_mean_std import RunningMeanStd
from rl_shared.packing import Array
from rl_shared.spaces import images
from rl_shared.spaces.layout import Leaf


class Preprocessed(NamedTuple):
    """A batch of n observations, split by kind and ready for a body. Any thread may read it."""

    observations: Tensor
    """[n, width]: all values as they were uploaded."""
    numbers: Tensor
    """[n, numbers]: all continuous and binary values that are not part of an image."""
    choices: Tensor
    """[n, choices]: each discrete value, as an index from 0."""
    images: list[Tensor]
    """One tensor [n, channels, height, width] for each image."""

    def joined(self, other: "Preprocessed") -> "Preprocessed":
        """Appends other leaves of the same observations, in the order of `InputLayout.joined`."""
        numbers, choices = (
            torch.cat([self.numbers, other.numbers], 1),
            torch.cat([self.choices, other.choices], 1),
        )
        return Preprocessed(self.observations, numbers, choices, self.images + other.images)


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
        self.clips = bool(adapts.any())

    def forward(self, features: Tensor) -> Tensor:
        mean, scale = self.mean, torch.exp(-self.log_std)
        if features.dim() > 2 and not torch.compiler.is_exporting():
            # Broadcasting over a few channels that come last in memory is several times as slow as this.
            mean, scale = (torch.empty_like(features[:1]).copy_(each) for each in (mean, scale))
        # This works in place, because on a batch of images each new tensor costs as much as a convolution.
        scaled = (features - mean).mul_(scale)
        return scaled.clamp_(-self.CLIP, self.CLIP) if self.clips else scaled

    def plan_move(self, moments: RunningMeanStd) -> Callable[[float], None] | None:
        """Returns a function that sets the statistics a fraction of the way from here to the running ones.

        A statistic moves only if it is more than one step from its running value, and it ends on the nearest
        step. Returns None if no statistic is that far.
        """
        # Observed values must stay inside the clip, or every sprite on a blank screen would look the same.
        running_std = moments.std.maximum(moments.max_deviation / (0.9 * self.CLIP)).view_as(self.mean)
        adapts = self.adapts & (moments.count > 0).view_as(self.mean)

        def target(current: Tensor, running: Tensor, step: Tensor | float) -> Tensor:
            moves = adapts & ((running - current).abs() > step)
            return torch.where(moves, (running / step).round() * step, current).float().double()

        mean, log_std = self.mean.double(), self.log_std.double()
        mean_step = (self.GRID * running_std).log2().floor().exp2()
        new_mean = target(mean, moments.mean.view_as(mean), mean_step)
        new_log_std = target(log_std, running_std.log(), self.GRID)
        if new_mean.equal(mean) and new_log_std.equal(log_std):
            return None

        def move(fraction: float) -> None:
            # The output, and not each statistic, is what moves in a straight line. Otherwise a mean that is
            # still far off would be divided by a deviation that is already small.
            old, new = (1 - fraction) * torch.exp(-log_std), fraction * torch.exp(-new_log_std)
            self.mean.copy_(mean.lerp(new_mean, new / (old + new)))
            self.log_std.copy_(log_std.where(log_std == new_log_std, -(old + new).log()))

        return move


class InputLayout(NamedTuple):
    """Some leaves of an observation by kind, with their starts in the flat input. Any thread may read it."""

    numbers: list[tuple[Leaf, int]]
    choices: list[tuple[Leaf, int]]
    images: list[Image]

    @classmethod
    def of(cls, placed: Iterable[tuple[Leaf, int]], images_setting: str) -> "InputLayout":
        layout = cls([], [], [])
        for leaf, start in placed:
            if (channels_last := images.channels_last(leaf, images_setting)) is not None:
                layout.images.append(Image(leaf, start, channels_last))
            else:
                (layout.numbers if leaf.is_box or leaf.is_binary else layout.choices).append((leaf, start))
        return layout

    def joined(self, other: "InputLayout") -> "InputLayout":
        return InputLayout(
            self.numbers + other.numbers, self.choices + other.choices, self.images + other.images
        )

    @property
    def leaves(self) -> list[tuple[Leaf, int]]:
        return [*self.numbers, *self.choices, *((image.leaf, image.start) for image in self.images)]

    @property
    def number_count(self) -> int:
        return sum(leaf.size for leaf, _ in self.numbers)

    @property
    def counts(self) -> Array:
        """[choices]: how many values each discrete element can take."""
        return np.concatenate([np.zeros(0, np.int64), *(leaf.counts for leaf, _ in self.choices)])


class Preprocessor(nn.Module):
    """Takes its leaves from observations [n, width], and standardises them. The training thread owns it."""

    def __init__(self, placed: Iterable[tuple[Leaf, int]], settings: ModelSettings) -> None:
        """`placed` has the leaves to take, each with its start in the flat input."""
        super().__init__()
        self.layout = InputLayout.of(placed, settings.images)
        self.numbers, self.choices, self.images = self.layout
        # Binary features are not standardised, because a rare one would become a very large value.
        adapts = [np.full(x.size, x.is_box and x.dtype != bool) for x, _ in self.numbers]
        number_adapts = np.concatenate([np.zeros(0, bool), *adapts]) & settings.normalise
        self.number_count = self.layout.number_count
        self.scales = nn.ModuleList([Normaliser(number_adapts)] if self.number_count else [])
        for image in self.images:
            per_channel = np.full((image.shape[0], 1, 1), settings.normalise and image.leaf.dtype != bool)
            self.scales.append(Normaliser(per_channel, *_initial_statistics(image.leaf)))

    @property
    def normalisers(self) -> list[Normaliser]:
        return [scale for scale in self.scales if isinstance(scale, Normaliser)]

    @property
    def may_have_outliers(self) -> list[bool]:
        """For each normaliser, whether it follows values that can be far from the others. Bytes cannot."""
        wide = [True] * bool(self.number_count) + [image.leaf.dtype.itemsize > 1 for image in self.images]
        return [is_wide and each.clips for is_wide, each in zip(wide, self.normalisers, strict=True)]

    def forward(self, observations: Tensor) -> Preprocessed:
        scaled = [scale(raw) for scale, raw in zip(self.scales, self._raw(observations), strict=True)]
        numbers = scaled.pop(0) if self.number_count else observations[:, :0]
        return Preprocessed(observations, numbers, _columns(observations, self.choices).long(), scaled)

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
