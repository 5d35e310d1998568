"""Copies one built-in body into another that reads other fields. Call it without gradients."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from rl_server.training.forking.axes import NOTHING, Block, Labels, Match, match, placed, plain
from rl_server.training.forking.tally import Tally
from rl_server.training.forking.tensors import copy_by_place, copy_columns, copy_rows
from rl_server.training.model.bodies import BuiltIn
from rl_server.training.model.image_layers import POOLED, PooledGrid
from rl_server.training.model.preprocessor import Image, InputLayout


class Body(NamedTuple):
    """A built-in body with what it reads, and where its own features start among all."""

    layers: BuiltIn
    layout: InputLayout
    labels: Labels
    start: int = 0

    def by_role(self) -> dict[str, "Body"]:
        """The layers of a body without images are those that other fields get beside an image."""
        if not self.layout.images:
            return {"fields": self}
        if (fields := self.layers.fields) is None:
            return {"images": self}
        own = Body(fields, self.layout._replace(images=[]), self.labels, self.layers.width - fields.width)
        return {"images": self, "fields": own}


def copy_body(old: Body, new: Body, tally: Tally) -> Match:
    """Returns which of their features match."""
    sources, targets = old.by_role(), new.by_role()
    features = NOTHING
    for role in sources.keys() & targets.keys():
        source, target = sources[role], targets[role]
        _copy_table(source, target, tally)
        _copy_first_layer(source, target, tally)
        copy_by_place(source.layers.rest, target.layers.rest)
        copy_by_place(source.layers.activations, target.layers.activations)
        width = target.layers.width // (1 if target.layers.fields is None else 2)
        features = features.then(Match.by_place(width, width), source.start, target.start)
    return features


def _copy_table(old: Body, new: Body, tally: Tally) -> None:
    if new.layers.table is None:
        return
    new.layers.table.zero_()
    if old.layers.table is not None:
        axes = [_choices(each, each.layers.one_hot) for each in (old, new)]
        tally.add(axes[0], axes[1], rows := match(*axes))
        copy_rows(old.layers.table, new.layers.table, rows)


def _copy_first_layer(old: Body, new: Body, tally: Tally) -> None:
    if new.layers.first is None:
        return
    new.layers.first.weight.zero_()
    if old.layers.first is None:
        return
    images, embeddings = _copy_convolutions(old, new), _copy_embeddings(old, new)
    old_axis = _first_axis(old, {x: x for x in images.values()}, {x: x for x in embeddings.values()})
    new_axis, weights = _first_axis(new, images, embeddings), old.layers.first.weight.clone()
    _adapt_columns(weights, old, old_axis, new, new_axis, images)
    tally.add(old_axis, new_axis, columns := match(old_axis, new_axis))
    copy_columns(weights, new.layers.first.weight, columns)
    new.layers.first.bias.copy_(old.layers.first.bias)


def _choices(body: Body, elements: Tensor) -> list[Block]:
    blocks = body.labels.choices(body.layout.choices)
    return [blocks[index] for index in elements.tolist()]


def _copy_convolutions(old: Body, new: Body) -> dict[int, int]:
    """Returns the index of the old image that each new one continues.

    A grid may change its size, since its features are pooled. Those of a larger image would all move.
    """
    sources, found = {old.labels.key(x.leaf): i for i, x in enumerate(old.layout.images)}, {}
    for index, image in enumerate(new.layout.images):
        if (source := sources.get(new.labels.key(image.leaf))) is None:
            continue
        before, stacks = (
            old.layout.images[source],
            (old.layers.convolutions[source], new.layers.convolutions[index]),
        )
        if all(isinstance(x, PooledGrid) for x in stacks) or before.shape[1:] == image.shape[1:]:
            copy_by_place(*stacks)
            first = [next(x for x in each.modules() if isinstance(x, nn.Conv2d)).weight for each in stacks]
            copy_columns(
                first[0], first[1], match([old.labels.channels(before)], [new.labels.channels(image)])
            )
            found[index] = source
    return found


def _copy_embeddings(old: Body, new: Body) -> dict[int, int]:
    """Returns the index of the old vocabulary that each new one continues: that of its first known slot."""
    sources = {x.key: i for i, each in enumerate(old.layers.embedded) for x in _choices(old, each.slots)}
    found = {}
    for index, embedding in enumerate(new.layers.embedded):
        if known := [sources[x.key] for x in _choices(new, embedding.slots) if x.key in sources]:
            table = old.layers.embedded[known[0]].table
            rows, size = map(min, table.shape, embedding.table.shape)
            embedding.table[:, :size] = 0
            embedding.table[:rows, :size].copy_(table[:rows, :size])
            found[index] = known[0]
    return found


def _first_axis(body: Body, images: dict[int, int], embeddings: dict[int, int]) -> list[Block]:
    """Labels the first dense layer's inputs. Images and vocabularies go by their index in the old body."""
    axis = body.labels.numbers(body.layout.numbers)
    for index, image in enumerate(body.layout.images):
        axis += _image_blocks(body, image, index, images.get(index, object()))
    for index, embedding in enumerate(body.layers.embedded):
        source, size = embeddings.get(index, object()), embedding.table.shape[1]
        slots = _choices(body, embedding.slots)
        axis += [plain(("slot", source, each.key), size, each.field) for each in slots]
        if len(slots) > 1:
            axis.append(plain(("sum", source, frozenset(each.key for each in slots)), size))
    assert body.layers.first is not None
    return [*axis, plain("memory", body.layers.first.in_features - sum(x.places.size for x in axis))]


def _image_blocks(body: Body, image: Image, index: int, source: object) -> list[Block]:
    if not isinstance(body.layers.convolutions[index], PooledGrid):
        return [plain(("image", source, "features"), body.layers.image_widths[index], image.leaf.name)]
    cells = body.labels.channels(image, image.shape[1:])._replace(key=("image", source, "cells"))
    return [plain(("image", source, "features"), POOLED, image.leaf.name), cells]


def _adapt_columns(
    weights: Tensor,
    old: Body,
    old_axis: list[Block],
    new: Body,
    new_axis: list[Block],
    images: dict[int, int],
) -> None:
    """Changes the old first layer's weights so that they have their old effect on the new body's inputs.

    A grid's gain depends on its size. The sum of a vocabulary's slots changes if slots come or go, so its
    weights are then shared out among the slots.
    """
    gains, new_keys = {}, {each.key for each in new_axis}
    for index, source in images.items():
        stacks = old.layers.convolutions[source], new.layers.convolutions[index]
        if isinstance(stacks[0], PooledGrid) and isinstance(stacks[1], PooledGrid):
            gains[source] = stacks[0].gain / stacks[1].gain
    blocks = list(placed(old_axis))
    for position, block in enumerate(blocks):
        match block.key:
            case ("image", int(source), _):
                weights[:, np.sort(block.places, axis=None)] *= gains.get(source, 1.0)
            case ("sum", _, frozenset(slots)) if block.key not in new_keys:
                for slot in blocks[position - len(slots) : position]:
                    weights[:, slot.places] += weights[:, block.places] / math.sqrt(len(slots))
