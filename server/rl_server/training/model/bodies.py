"""The built-in network that maps a preprocessed observation to features."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from rl_server.config.settings import ModelSettings
from rl_server.training.model.embeddings import Embedding, embedded_counts
from rl_server.training.model.fast_layers import Linear, Tanh
from rl_server.training.model.image_layers import image_layers
from rl_server.training.model.preprocessor import InputLayout, Preprocessed
from rl_shared.errors import Error

_MAX_VOCABULARIES = 1024
_BYTES_PER_TRAINED_WEIGHT = 16
"""A float32 weight, its gradient, and Adam's two moments."""


class ModelError(Error):
    """A model cannot be built or run for these spaces."""


class BodyOutput(NamedTuple):
    """What a body makes of n observations. Any thread may read it."""

    features: Tensor
    """[n, width]"""
    logits: Tensor | None = None
    """[n, some]: logits and means that a user's actor gives itself, in place of the last layer."""


def dense(inputs: int, outputs: int, gain: float = 1.0, *, bias: bool = True) -> nn.Linear:
    """Makes a linear layer with a zero bias, and normal weights of standard deviation gain / sqrt(inputs)."""
    layer = Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=gain / inputs**0.5)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class BuiltIn(nn.Module):
    """The default body, which gives features [n, width]. The thread of its actor or critic owns it.

    Each image goes through its own convolutions, and each wide choice through its vocabulary's embedding.
    Dense layers then read those outputs, the numbers and the other choices, which are one-hot.

    An image gives those layers thousands of inputs, among which a few other fields would be lost. So beside
    an image the other fields also get dense layers of their own, whose features follow the rest.
    """

    one_hot: Tensor
    """Which of the discrete elements are one-hot."""
    offsets: Tensor
    """Where the encoding of each of those starts in the concatenation of all."""

    def __init__(
        self, layout: InputLayout, settings: ModelSettings, extra: int = 0, *, layer_norm: bool = False
    ) -> None:
        """`extra` is the width of further inputs to the first dense layer, such as a memory's output."""
        super().__init__()
        hidden, counts = settings.hidden, layout.counts
        stacks = [image_layers(image.shape, settings) for image in layout.images]
        self.convolutions = nn.ModuleList(stack for stack, _ in stacks)
        self.image_widths = [width for _, width in stacks]
        vocabularies = embedded_counts(counts) if settings.embeddings else []
        if len(vocabularies) > _MAX_VOCABULARIES:
            raise ModelError(
                f"{len(vocabularies):,} vocabularies are past the limit of {_MAX_VOCABULARIES:,}"
            )
        embeddings = [Embedding(counts, count) for count in vocabularies]
        self.embeddings = nn.ModuleList(embeddings)
        one_hot = np.flatnonzero(~np.isin(counts, vocabularies))
        counts = counts[one_hot]
        self.register_buffer("one_hot", torch.from_numpy(one_hot), persistent=False)
        self.register_buffer("offsets", torch.from_numpy(counts.cumsum() - counts), persistent=False)

        widths = [*self.image_widths, *(each.width for each in embeddings)]
        inputs = layout.number_count + sum(widths) + extra
        fan_in = inputs + len(counts)
        self.first = dense(inputs, hidden[0], (inputs / fan_in) ** 0.5) if inputs else None
        # A one-hot input selects a row of this table, so a wide one takes no more time per step.
        table = torch.randn(int(counts.sum()), hidden[0]) / fan_in**0.5
        self.table = nn.Parameter(table) if len(counts) else None
        # Thousands of positive features from a convolution would soon saturate tanh.
        activation = nn.ReLU() if stacks else Tanh()
        self.activations = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.ReLU()) if layer_norm else activation for width in hidden
        )
        self.rest = nn.ModuleList(dense(a, b, 2**0.5 if stacks else 1.0) for a, b in pairwise(hidden))
        self.fields = None
        if stacks and (layout.numbers or layout.choices) and not settings.has_first_image_layers:
            self.fields = BuiltIn(layout._replace(images=[]), settings, layer_norm=layer_norm)
        self.width = hidden[-1] * (1 if self.fields is None else 2)

    @property
    def embedded(self) -> list[Embedding]:
        return [each for each in self.embeddings if isinstance(each, Embedding)]

    def forward(self, inputs: Preprocessed, *extra: Tensor) -> BodyOutput:
        terms = []
        if self.first is not None:
            convolved = (stack(image) for stack, image in zip(self.convolutions, inputs.images, strict=True))
            embedded = (embedding(inputs.choices) for embedding in self.embeddings)
            parts = [part for part in (inputs.numbers, *convolved, *embedded, *extra) if part.shape[1]]
            terms.append(self.first(torch.cat(parts, dim=1)))
        if self.table is not None:
            choices = inputs.choices.index_select(1, self.one_hot) if self.embeddings else inputs.choices
            terms.append(_sum_of_rows(self.table, choices + self.offsets))
        first_activation, *activations = self.activations
        features: Tensor = first_activation(sum(terms[1:], terms[0]))
        for layer, activation in zip(self.rest, activations, strict=True):
            features = activation(layer(features))
        if self.fields is not None:
            features = torch.cat([features, self.fields(inputs._replace(images=[])).features], dim=1)
        return BodyOutput(features)


def bounded_built_in(
    layout: InputLayout, settings: ModelSettings, extra: int = 0, *, layer_norm: bool = False
) -> BuiltIn:
    """Makes the built-in body, or raises `ModelError` before allocating one too large to train here."""
    with torch.device("meta"):
        weights = sum(each.numel() for each in BuiltIn(layout, settings, extra).parameters())
    if weights > (limit := psutil.virtual_memory().total // _BYTES_PER_TRAINED_WEIGHT):
        reason = (
            f"a network needs {weights:,} weights, past the limit of {limit:,} that the server's memory sets"
        )
        raise ModelError(f"{reason}: shrink the observation, or the model on the server")
    return BuiltIn(layout, settings, extra, layer_norm=layer_norm)


def _sum_of_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Sums the rows of `table` at the indices `rows` [n, choices], which gives [n, table width]."""
    # An embedding bag exports to ONNX as a loop. For one step, a lookup and a sum are as fast as the bag.
    if torch.compiler.is_exporting():
        return nn.functional.embedding(rows, table).sum(dim=1)
    return nn.functional.embedding_bag(rows, table, mode="sum")
