"""Copies one policy's networks into those of its fork.

A weight that reads a new input starts at 0, so a fork that only has more inputs acts as its origin did.
Anything else that is new keeps its random start. A user's module is opaque, so its tensors match by place.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_server.training.forking.axes import NOTHING, Block, Labels, Match, match, placed, plain
from rl_server.training.model.action_critic import POWERS
from rl_server.training.model.bodies import BuiltIn
from rl_server.training.model.custom import Custom
from rl_server.training.model.image_layers import POOLED, PooledGrid
from rl_server.training.model.memory import LSTM
from rl_server.training.model.preprocessor import Image, InputLayout
from rl_server.training.rllib.module import ActorCriticModule
from rl_shared.spaces.layout import Spaces

_MAX_LISTED = 12


class _Body(NamedTuple):
    """A built-in body with what it reads, and where its own features start among all."""

    layers: BuiltIn
    layout: InputLayout
    labels: Labels
    start: int = 0

    def by_role(self) -> dict[str, "_Body"]:
        """The layers of a body without images are those that other fields get beside an image."""
        if not self.layout.images:
            return {"fields": self}
        if (fields := self.layers.fields) is None:
            return {"images": self}
        own = _Body(fields, self.layout._replace(images=[]), self.labels, self.layers.width - fields.width)
        return {"images": self, "fields": own}


class _Tally:
    """Counts how much of each field has been carried over, for the log. The training thread owns it."""

    def __init__(self) -> None:
        self.kept, self.sizes, self.used = Counter[str](), Counter[str](), set[str]()

    def add(self, old: list[Block], new: list[Block], matched: Match) -> None:
        old_matched, new_matched = set(matched.old.tolist()), set(matched.new.tolist())
        self.used |= {x.field for x in placed(old) if old_matched.intersection(x.places.ravel().tolist())}
        for block in placed(new):
            self.sizes[block.field] += block.places.size
            self.kept[block.field] += len(new_matched.intersection(block.places.ravel().tolist()))

    def describe(self, old_fields: list[str], new_fields: list[str]) -> str:
        groups = {
            "kept": [x for x in new_fields if 0 < self.kept[x] == self.sizes[x]],
            "kept in part": [x for x in new_fields if 0 < self.kept[x] < self.sizes[x]],
            "new": [x for x in new_fields if not self.kept[x]],
            "dropped": [x for x in old_fields if x not in self.used],
        }
        return "; ".join(f"{label}: {_listed(names)}" for label, names in groups.items() if names)


class Transfer:
    """One copy from `old` to `new`, which must have the same layer widths. The training thread owns it."""

    def __init__(
        self, old: ActorCriticModule, old_spaces: Spaces, new: ActorCriticModule, new_spaces: Spaces
    ) -> None:
        self._old, self._new, self._spaces = old, new, (old_spaces, new_spaces)
        self._labels = Labels(old_spaces, new_spaces), Labels(new_spaces, old_spaces)
        self._tally = _Tally()

    @torch.no_grad()
    def run(self) -> str:
        """Returns what the actor has kept, for the log."""
        self._copy_normalisers()
        self._copy_actor()
        summary = self._summary()
        self._copy_critic()
        self._copy_action_critic()
        return summary

    def _summary(self) -> str:
        old, new = (
            [
                *(x.name for x, _ in module.actor.preprocessor.layout.leaves),
                *(x.name for x in own.actions.leaves),
            ]
            for module, own in zip((self._old, self._new), self._spaces, strict=True)
        )
        if isinstance(self._new.actor.network.body, BuiltIn):
            return self._tally.describe(old, new)
        return "the custom model's tensors were matched by name and place, whatever fields they read"

    def _copy_normalisers(self) -> None:
        """A field may have moved between the actor and the critic, so every pair is tried."""
        sides = [
            zip(_normaliser_axes(module, labels), module.normalisers(), strict=True)
            for module, labels in zip((self._old, self._new), self._labels, strict=True)
        ]
        old_side = list(sides[0])
        for new_axis, targets in sides[1]:
            for old_axis, sources in old_side:
                features = match(old_axis, new_axis)
                for source, target in zip(sources, targets, strict=True):
                    for name, values in source.state_dict().items():
                        _copy_rows(values.view(-1), target.get_buffer(name).view(-1), features)

    def _copy_actor(self) -> None:
        old, new = self._old.actor.network, self._new.actor.network
        features = self._copy_body(old.body, new.body, for_critic=False)
        if old.memory is not None and new.memory is not None:
            _copy_by_place(old.memory, new.memory)
            reader = "from_input" if isinstance(new.memory, LSTM) else "token"
            _copy_columns(getattr(old.memory, reader).weight, getattr(new.memory, reader).weight, features)
        features = self._with_memory(features, old.body.width, new.body.width)
        axes = [[*each.action_choices(), *each.action_numbers()] for each in self._labels]
        self._tally.add(axes[0], axes[1], outputs := match(*axes))
        if old.last is not None and new.last is not None:
            if old.body_gives_logits or new.body_gives_logits:
                outputs = Match.by_place(old.last.out_features, new.last.out_features)
            _copy_layer(old.last, new.last, outputs, features)
        if old.log_std is not None and new.log_std is not None:
            _copy_rows(old.log_std, new.log_std, match(*(each.action_numbers() for each in self._labels)))

    def _copy_critic(self) -> None:
        old, new = self._old.critic, self._new.critic
        features = self._copy_body(old.body, new.body, for_critic=True)
        if not isinstance(new.body, BuiltIn):
            features = self._with_memory(features, old.body.width, new.body.width)
        _copy_layer(old.last, new.last, Match.by_place(1, 1), features)
        _copy_by_place(old.returns, new.returns)

    def _copy_action_critic(self) -> None:
        old, new = self._old.action_critic, self._new.action_critic
        if old is None or new is None:
            return
        features = self._copy_body(old.body, new.body, for_critic=True)
        if not isinstance(new.head, nn.Identity):
            _copy_by_place(old.head, new.head)
            features = Match.by_place(old.last.in_features, new.last.in_features)
        if old.like_actor is not None and new.like_actor is not None:
            _copy_by_place(old.like_actor, new.like_actor)
        axes = (
            [plain("value", 1), *x.action_choices(), *(b for n in range(POWERS) for b in x.action_numbers(n))]
            for x in self._labels
        )
        _copy_layer(old.last, new.last, match(*axes), features)
        new.mean.copy_(old.mean)
        new.std.copy_(old.std)

    def _with_memory(self, features: Match, old_width: int, new_width: int) -> Match:
        width = self._new.actor.network.memory_output_width
        return features.then(Match.by_place(width, width), old_width, new_width)

    def _copy_body(self, old: BuiltIn | Custom, new: BuiltIn | Custom, *, for_critic: bool) -> Match:
        """Returns which of their features match."""
        if not (isinstance(old, BuiltIn) and isinstance(new, BuiltIn)):
            _copy_by_place(old, new)
            return Match.by_place(old.width, new.width)
        sources, targets = (
            _Body(layers, _layout(module, for_critic), labels).by_role()
            for layers, module, labels in zip((old, new), (self._old, self._new), self._labels, strict=True)
        )
        features = NOTHING
        for role in sources.keys() & targets.keys():
            source, target = sources[role], targets[role]
            self._copy_table(source, target)
            self._copy_first_layer(source, target)
            _copy_by_place(source.layers.rest, target.layers.rest)
            _copy_by_place(source.layers.activations, target.layers.activations)
            width = target.layers.width // (1 if target.layers.fields is None else 2)
            features = features.then(Match.by_place(width, width), source.start, target.start)
        return features

    def _copy_table(self, old: _Body, new: _Body) -> None:
        if new.layers.table is None:
            return
        new.layers.table.zero_()
        if old.layers.table is not None:
            axes = [_choices(each, each.layers.one_hot) for each in (old, new)]
            self._tally.add(axes[0], axes[1], rows := match(*axes))
            _copy_rows(old.layers.table, new.layers.table, rows)

    def _copy_first_layer(self, old: _Body, new: _Body) -> None:
        if new.layers.first is None:
            return
        new.layers.first.weight.zero_()
        if old.layers.first is None:
            return
        images, embeddings = _copy_convolutions(old, new), _copy_embeddings(old, new)
        old_axis = _first_axis(old, {x: x for x in images.values()}, {x: x for x in embeddings.values()})
        new_axis, weights = _first_axis(new, images, embeddings), old.layers.first.weight.clone()
        _adapt_columns(weights, old, old_axis, new, new_axis, images)
        self._tally.add(old_axis, new_axis, columns := match(old_axis, new_axis))
        _copy_columns(weights, new.layers.first.weight, columns)
        new.layers.first.bias.copy_(old.layers.first.bias)


def _layout(module: ActorCriticModule, for_critic: bool) -> InputLayout:
    own = module.actor.preprocessor.layout
    return own.joined(module.critic.preprocessor.layout) if for_critic else own


def _normaliser_axes(module: ActorCriticModule, labels: Labels) -> list[list[Block]]:
    axes = []
    for layout in module.actor.preprocessor.layout, module.critic.preprocessor.layout:
        axes += [labels.numbers(layout.numbers)] if layout.numbers else []
        axes += [[labels.channels(image)] for image in layout.images]
    return axes


def _choices(body: _Body, elements: Tensor) -> list[Block]:
    blocks = body.labels.choices(body.layout.choices)
    return [blocks[index] for index in elements.tolist()]


def _copy_convolutions(old: _Body, new: _Body) -> dict[int, int]:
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
            _copy_by_place(*stacks)
            first = [next(x for x in each.modules() if isinstance(x, nn.Conv2d)).weight for each in stacks]
            _copy_columns(
                first[0], first[1], match([old.labels.channels(before)], [new.labels.channels(image)])
            )
            found[index] = source
    return found


def _copy_embeddings(old: _Body, new: _Body) -> dict[int, int]:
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


def _first_axis(body: _Body, images: dict[int, int], embeddings: dict[int, int]) -> list[Block]:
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


def _image_blocks(body: _Body, image: Image, index: int, source: object) -> list[Block]:
    if not isinstance(body.layers.convolutions[index], PooledGrid):
        return [plain(("image", source, "features"), body.layers.image_widths[index], image.leaf.name)]
    cells = body.labels.channels(image, image.shape[1:])._replace(key=("image", source, "cells"))
    return [plain(("image", source, "features"), POOLED, image.leaf.name), cells]


def _adapt_columns(
    weights: Tensor,
    old: _Body,
    old_axis: list[Block],
    new: _Body,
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


def _copy_rows(old: Tensor, new: Tensor, rows: Match) -> None:
    new[rows.new] = old[rows.old].to(new.device)


def _copy_columns(old: Tensor, new: Tensor, columns: Match) -> None:
    new.zero_()
    new[:, columns.new] = old[:, columns.old].to(new.device)


def _copy_layer(old: nn.Linear, new: nn.Linear, rows: Match, columns: Match) -> None:
    kept = new.weight[rows.new]
    _copy_columns(old.weight[rows.old], kept, columns)
    new.weight[rows.new] = kept
    _copy_rows(old.bias, new.bias, rows)


def _copy_by_place(old: nn.Module, new: nn.Module) -> None:
    """Copies the corner that two tensors of one name share. The second axis is taken to be the inputs."""
    sources = old.state_dict()
    for name, target in new.state_dict().items():
        if (source := sources.get(name)) is not None and source.dim() == target.dim():
            corner = tuple(slice(min(sizes)) for sizes in zip(source.shape, target.shape, strict=True))
            target[corner[:1]].zero_()
            target[corner].copy_(source[corner])


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more
