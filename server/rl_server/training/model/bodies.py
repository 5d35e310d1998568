"""The networks that map a preprocessed observation to features: the built-in one, and a user's own."""

import copy
import math
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_server.training.model.preprocessor import Preprocessed, Preprocessor
from rl_shared.errors import Error
from rl_shared.spaces.layout import Path, Spaces, assemble

Factory = Callable[[Space[Any], Space[Any]], nn.Module]
"""Makes a user's module from the observation space and the action space."""

_LARGE_IMAGE_SIDE = 48
"""If both sides of an image have at least this many pixels, the first convolution has a stride of 4."""
_MAX_CELLS = 100
"""Feature maps are halved down to this many cells, so the model's size hardly depends on the image's."""


class ModelError(Error):
    """A model cannot be built or run for these spaces."""


def dense(inputs: int, outputs: int, gain: float = 1.0, *, bias: bool = True) -> nn.Linear:
    """Makes a linear layer with a zero bias, and normal weights of standard deviation gain / sqrt(inputs)."""
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=gain / inputs**0.5)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class BuiltIn(nn.Module):
    """The default body, which gives features [n, width]. The thread of its actor or critic owns it.

    Each image goes through its own convolutions. Dense layers then read those outputs, the numbers and the
    one-hot choices.
    """

    def __init__(self, preprocessor: Preprocessor, hidden: Sequence[int], extra: int = 0) -> None:
        """`extra` is the width of further inputs to the first dense layer, such as a memory's output."""
        super().__init__()
        stacks = [_convolutions(*image.shape) for image in preprocessor.images]
        self.convolutions = nn.ModuleList(stack for stack, _ in stacks)
        inputs = preprocessor.number_count + sum(size for _, size in stacks) + extra
        fan_in = inputs + preprocessor.choice_count
        self.first = dense(inputs, hidden[0], (inputs / fan_in) ** 0.5) if inputs else None
        # A one-hot input selects a row of this embedding table, so a wide one takes no more time per step.
        table = torch.randn(preprocessor.one_hot_width, hidden[0]) / fan_in**0.5
        self.table = nn.Parameter(table) if preprocessor.choice_count else None
        # Thousands of positive features from a convolution would soon saturate tanh.
        self.activation = nn.ReLU() if stacks else nn.Tanh()
        self.rest = nn.ModuleList(dense(a, b, 2**0.5 if stacks else 1.0) for a, b in pairwise(hidden))
        self.width = hidden[-1]

    def forward(self, inputs: Preprocessed, *extra: Tensor) -> Tensor:
        terms = []
        if self.first is not None:
            convolved = (stack(image) for stack, image in zip(self.convolutions, inputs.images, strict=True))
            parts = [part for part in (inputs.numbers, *convolved, *extra) if part.shape[1]]
            terms.append(self.first(torch.cat(parts, dim=1)))
        if self.table is not None:
            terms.append(_sum_of_rows(self.table, inputs.choices))
        features: Tensor = self.activation(sum(terms[1:], terms[0]))
        for layer in self.rest:
            features = self.activation(layer(features))
        return features


class Custom(nn.Module):
    """A body that wraps a user's module. The actor's thread owns it.

    The module gets observations in the structure of their space, and must return features [n, width].
    """

    def __init__(self, factory: Factory, spaces: Spaces, preprocessor: Preprocessor) -> None:
        super().__init__()
        self._space, self._observation_width = spaces.observation, spaces.observations.width
        self._numbers, self._images = [leaf for leaf, _ in preprocessor.numbers], preprocessor.images
        self._choices = [leaf for leaf, _ in preprocessor.choices]
        self.register_buffer("_offsets", preprocessor.offsets.clone(), persistent=False)
        try:
            module = factory(spaces.observation, spaces.action)
        except Exception as error:
            raise ModelError(f"model.custom raised {error!r}") from error
        if not isinstance(module, nn.Module):
            raise ModelError(f"model.custom returned a {type(module).__name__}, not a torch.nn.Module")
        self.module = module.cpu().float().eval()
        self.train()
        try:
            with torch.no_grad():
                features = self(preprocessor(torch.zeros(2, spaces.observations.width)))
        except Exception as error:
            raise _failure("a batch of 2 observations", error) from error
        try:
            copy.deepcopy(module)
        except Exception as error:
            raise ModelError(f"the custom model cannot be copied: {error!r}") from error
        if not (isinstance(features, Tensor) and features.dim() == 2 and len(features) == 2):
            given = (
                f"shape {tuple(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
            )
            raise ModelError(
                f"the custom model must return features [batch, n], but for 2 it returned {given}"
            )
        self.width = features.shape[1]

    def check_on_device(self, preprocessor: Preprocessor) -> None:
        """Raises `ModelError` unless the forward and backward passes run where the actor has been moved."""
        device = preprocessor.offsets.device
        inputs = preprocessor(torch.zeros(2, self._observation_width, device=device))
        try:
            features, trained = self(inputs), [each for each in self.parameters() if each.requires_grad]
            if features.requires_grad:
                torch.autograd.grad(features.sum(), trained, allow_unused=True)
            # A module that keeps a tensor from a pass with gradients, as weight norm does, cannot be copied.
            with torch.no_grad():
                self(inputs)
        except Exception as error:
            raise _failure(f"the training device, {device}", error) from error

    def train(self, mode: bool = True) -> "Custom":
        """Keeps the user's module in evaluation mode.

        With dropout or batch statistics, the learner and the clients would compute different outputs.
        """
        for layer in self.module.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass for these in evaluation mode.
                layer.dropout, layer.training = 0.0, mode
        return self

    def forward(self, inputs: Preprocessed) -> Any:
        batch = len(inputs.numbers)
        values: dict[Path, Tensor] = {
            image.leaf.path: image.to_space_shape(pixels)
            for image, pixels in zip(self._images, inputs.images, strict=True)
        }
        indices = inputs.choices - self.get_buffer("_offsets")
        for leaves, columns in ((self._numbers, inputs.numbers), (self._choices, indices)):
            start = 0
            for leaf in leaves:
                values[leaf.path] = columns[:, start : start + leaf.size].reshape(batch, *leaf.shape)
                start += leaf.size
        return self.module(assemble(self._space, lambda path: values[path].contiguous()))


def _failure(place: str, error: Exception) -> ModelError:
    message = f"the custom model failed on {place}: {error!r}"
    if re.search(r"(?i)\bdevices?\b|cuda", str(error)):
        message += (
            ". It must run on both the CPU and the GPU. In forward, make tensors with "
            "device=observation.device, and keep constant ones with register_buffer"
        )
    return ModelError(message)


def _sum_of_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Sums the rows of `table` at the indices `rows` [n, choices], which gives [n, table width]."""
    # An embedding bag exports to ONNX as a loop. For one step, a lookup and a sum are as fast as the bag.
    if torch.compiler.is_exporting():
        return nn.functional.embedding(rows, table).sum(dim=1)
    return nn.functional.embedding_bag(rows, table, mode="sum")


def _convolutions(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """Returns one image's layers and their output width. Padding keeps the edges at any image size."""
    sides, layers = [height, width], list[nn.Module]()

    def add(outputs: int, strides: tuple[int, int]) -> None:
        nonlocal channels, sides
        kernel = (2 * strides[0] + 1, 2 * strides[1] + 1) if max(strides) > 2 else (3, 3)
        layer = nn.Conv2d(channels, outputs, kernel, strides, padding=(kernel[0] // 2, kernel[1] // 2))
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        assert layer.bias is not None
        nn.init.zeros_(layer.bias)
        layers.extend((layer, nn.ReLU()))
        channels, sides = outputs, [math.ceil(n / stride) for n, stride in zip(sides, strides, strict=True)]

    add(16, (4, 4) if min(sides) >= _LARGE_IMAGE_SIDE else (1, 1))
    while math.prod(sides) > _MAX_CELLS:
        add(32, (2 if sides[0] > 4 else 1, 2 if sides[1] > 4 else 1))
    add(32, (1, 1))
    return nn.Sequential(*layers, nn.Flatten()), channels * math.prod(sides)
