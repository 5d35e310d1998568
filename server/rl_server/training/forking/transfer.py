"""Copies one policy's networks into those of its fork.

A weight that reads a new input starts at 0, so a fork that only has more inputs acts as its origin did.
Anything else that is new keeps its random start. A user's module is opaque, so its tensors match by place.
"""

import torch
from torch import nn

from rl_server.training.forking.axes import Block, Labels, Match, match, plain
from rl_server.training.forking.built_in import Body, copy_body
from rl_server.training.forking.tally import Tally
from rl_server.training.forking.tensors import copy_by_place, copy_columns, copy_layer, copy_rows
from rl_server.training.model.action_critic import POWERS
from rl_server.training.model.bodies import BuiltIn
from rl_server.training.model.custom import Custom
from rl_server.training.model.memory import LSTM
from rl_server.training.model.preprocessor import InputLayout
from rl_server.training.rllib.module import ActorCriticModule
from rl_shared.spaces.layout import Spaces


class Transfer:
    """One copy from `old` to `new`, which must have the same layer widths. The training thread owns it."""

    def __init__(
        self, old: ActorCriticModule, old_spaces: Spaces, new: ActorCriticModule, new_spaces: Spaces
    ) -> None:
        self._old, self._new, self._spaces = old, new, (old_spaces, new_spaces)
        self._labels = Labels(old_spaces, new_spaces), Labels(new_spaces, old_spaces)
        self._tally = Tally()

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
                        copy_rows(values.view(-1), target.get_buffer(name).view(-1), features)

    def _copy_actor(self) -> None:
        old, new = self._old.actor.network, self._new.actor.network
        features = self._copy_body(old.body, new.body, for_critic=False)
        if old.memory is not None and new.memory is not None:
            copy_by_place(old.memory, new.memory)
            reader = "from_input" if isinstance(new.memory, LSTM) else "token"
            copy_columns(getattr(old.memory, reader).weight, getattr(new.memory, reader).weight, features)
        features = self._with_memory(features, old.body.width, new.body.width)
        axes = [[*each.action_choices(), *each.action_numbers()] for each in self._labels]
        self._tally.add(axes[0], axes[1], outputs := match(*axes))
        if old.last is not None and new.last is not None:
            if old.body_gives_logits or new.body_gives_logits:
                outputs = Match.by_place(old.last.out_features, new.last.out_features)
            copy_layer(old.last, new.last, outputs, features)
        if old.log_std is not None and new.log_std is not None:
            copy_rows(old.log_std, new.log_std, match(*(each.action_numbers() for each in self._labels)))

    def _copy_critic(self) -> None:
        old, new = self._old.critic, self._new.critic
        features = self._copy_body(old.body, new.body, for_critic=True)
        if not isinstance(new.body, BuiltIn):
            features = self._with_memory(features, old.body.width, new.body.width)
        copy_layer(old.last, new.last, Match.by_place(1, 1), features)
        copy_by_place(old.returns, new.returns)

    def _copy_action_critic(self) -> None:
        old, new = self._old.action_critic, self._new.action_critic
        if old is None or new is None:
            return
        features = self._copy_body(old.body, new.body, for_critic=True)
        if not isinstance(new.head, nn.Identity):
            copy_by_place(old.head, new.head)
            features = Match.by_place(old.last.in_features, new.last.in_features)
        if old.like_actor is not None and new.like_actor is not None:
            copy_by_place(old.like_actor, new.like_actor)
        axes = (
            [plain("value", 1), *x.action_choices(), *(b for n in range(POWERS) for b in x.action_numbers(n))]
            for x in self._labels
        )
        copy_layer(old.last, new.last, match(*axes), features)
        new.mean.copy_(old.mean)
        new.std.copy_(old.std)

    def _with_memory(self, features: Match, old_width: int, new_width: int) -> Match:
        width = self._new.actor.network.memory_output_width
        return features.then(Match.by_place(width, width), old_width, new_width)

    def _copy_body(self, old: BuiltIn | Custom, new: BuiltIn | Custom, *, for_critic: bool) -> Match:
        """Returns which of their features match."""
        if not (isinstance(old, BuiltIn) and isinstance(new, BuiltIn)):
            copy_by_place(old, new)
            return Match.by_place(old.width, new.width)
        source, target = (
            Body(layers, _layout(module, for_critic), labels)
            for layers, module, labels in zip((old, new), (self._old, self._new), self._labels, strict=True)
        )
        return copy_body(source, target, self._tally)


def _layout(module: ActorCriticModule, for_critic: bool) -> InputLayout:
    own = module.actor.preprocessor.layout
    return own.joined(module.critic.preprocessor.layout) if for_critic else own


def _normaliser_axes(module: ActorCriticModule, labels: Labels) -> list[list[Block]]:
    axes = []
    for layout in module.actor.preprocessor.layout, module.critic.preprocessor.layout:
        axes += [labels.numbers(layout.numbers)] if layout.numbers else []
        axes += [[labels.channels(image)] for image in layout.images]
    return axes
