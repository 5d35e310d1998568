"""Keeps a sample of recent states, on which the encoder compares the replica with the learner.

A delta that is fitted to one batch alone overfits it, and has a high KL on the next batch. So the sample
spans several batches, and only a third of it is replaced at each update.
"""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from rl_server.training.algo.rollout_batch import RolloutBatch, Rows
from rl_server.training.model.actor_critic import Actor, Steps
from rl_server.training.model.bodies import BuiltIn
from rl_server.training.model.image_layers import ChannelsLast

_MAX_SAMPLE_STEPS, _MAX_SCREEN_SAMPLE_STEPS = 1024, 768
"""Encoding takes time for each state, but deltas that are fitted to only 256 are several times as large."""
_MAX_SAMPLE_FLOATS = 1 << 25
_RENEWED_SHARE = 1 / 3
_SHORT_STEPS = 4
"""The length of a short segment."""
_COLUMNS = ("steps", "observations", "masks", "memories")
_GROUPS = 8
"""The sample is split into this many groups if the model has convolutions or a custom body. `kfac` gets only
one gradient of such layers from each group."""


class Segment(NamedTuple):
    """A few steps, which are consecutive if the model has memory. Any thread may read it."""

    observations: Tensor
    """[steps, width]"""
    masks: Tensor
    """[steps, choices]: which choices were legal."""
    memory: Tensor
    """[memory_size]: the memory's state before the first step."""


class StateSample(NamedTuple):
    """States in groups, each of which is one forward pass. Any thread may read it."""

    groups: list[Steps]
    masks: Tensor
    """[n, choices]: the action masks of all groups' steps, concatenated."""

    @classmethod
    def of(cls, segments: Sequence[Segment], short_groups: int) -> "StateSample":
        """Splits the short segments into at most `short_groups` groups, and puts the long ones in one more.

        The two kinds are kept apart because a model with memory pads each group to its longest segment.
        """
        segments = sorted(segments, key=lambda each: len(each.observations))
        size, groups = -(-len(segments) // short_groups), []
        for is_long, alike in groupby(segments, key=lambda each: len(each.observations) > _SHORT_STEPS):
            same = list(alike)
            groups += [same] if is_long else [same[at : at + size] for at in range(0, len(same), size)]
        return cls([_packed(group) for group in groups], torch.cat([each.masks for each in segments]))


class StatePool:
    """Holds the sample's segments between updates, on the actor's device. The training thread owns it."""

    def __init__(self, actor: Actor, row_steps: int) -> None:
        """`row_steps` is the length of a long segment. Only a model with memory has long segments."""
        self._choices, self._has_memory = actor.distributions.choices, bool(actor.memory_size)
        body, self._device = actor.network.body, actor.device
        self._groups = 1 if isinstance(body, BuiltIn) and not body.convolutions else _GROUPS
        sees_screen = any(isinstance(each, ChannelsLast) for each in body.modules())
        most = _MAX_SCREEN_SAMPLE_STEPS if sees_screen else _MAX_SAMPLE_STEPS
        steps = max(_SHORT_STEPS, min(most, _MAX_SAMPLE_FLOATS // actor.observations.width))
        # Short segments cover more kinds of state. Long ones show how an error in the memory accumulates.
        long = max(2, steps // (4 * row_steps)) if self._has_memory else 0
        # Both dicts are keyed by the segments' nominal length.
        self._capacities = {_SHORT_STEPS: max(2, (steps - long * row_steps) // _SHORT_STEPS)}
        if long:
            self._capacities[max(row_steps, _SHORT_STEPS + 1)] = long
        self._segments: dict[int, list[Segment]] = {length: [] for length in self._capacities}

    def renew(self, rollout: RolloutBatch, rows: Rows) -> tuple[StateSample, StateSample]:
        """Replaces part of the sample with states from the rollout.

        Returns a sample of new states alone, and then the whole sample.
        """
        fresh: list[Segment] = []
        for length, capacity in self._capacities.items():
            stored, renewed = self._segments[length], max(1, round(_RENEWED_SHARE * capacity))
            new = self._draw(rollout, rows, length, max(renewed, capacity - len(stored)))
            # The dict is replaced, not changed, so a shallow copy of the pool is enough to undo a renewal.
            self._segments = self._segments | {
                length: (new + [stored[at] for at in torch.randperm(len(stored))])[:capacity]
            }
            fresh += new[:renewed]
        return StateSample.of(fresh, 1), self.sample()

    @property
    def is_empty(self) -> bool:
        return not any(self._segments.values())

    def sample(self) -> StateSample:
        return StateSample.of([*chain(*self._segments.values())], self._groups)

    def state(self) -> dict[str, Tensor]:
        """Returns the tensors that a checkpoint stores for the pool."""
        state: dict[str, Tensor] = {}
        for length, stored in self._segments.items():
            if stored:
                observations, masks, memories = zip(*stored, strict=True)
                steps = torch.tensor([len(each) for each in observations])
                columns = steps, torch.cat(observations), torch.cat(masks), torch.stack(memories)
                state |= {f"{length}.{name}": each for name, each in zip(_COLUMNS, columns, strict=True)}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        """Loads the result of `state`."""
        for length in self._segments:
            if f"{length}.steps" in state:
                columns = (state[f"{length}.{name}"].to(self._device) for name in _COLUMNS)
                steps, observations, masks, memories = columns
                self._segments[length] = _split_segments(observations, masks, memories, steps.tolist())

    def _draw(self, rollout: RolloutBatch, rows: Rows, length: int, count: int) -> list[Segment]:
        """Draws up to `count` random segments of up to `length` steps."""
        if self._has_memory:
            rows = rows.pick(torch.randperm(len(rows.starts))[:count])
            ends = zip(rows.starts.tolist(), rows.lengths.clamp(max=length).tolist(), strict=True)
            spans, memories = [torch.arange(start, start + n) for start, n in ends], rows.memory
        else:
            step_indices = rollout.is_step.nonzero()[:, 0].cpu()
            spans = list(step_indices[torch.randperm(len(step_indices))][: count * length].split(length))
            memories = torch.zeros(len(spans), 0, device=self._device)
        indices, sizes = torch.cat(spans), [len(span) for span in spans]
        if (masks := rollout.masks(indices)) is None:
            masks = torch.ones(len(indices), self._choices, dtype=torch.bool, device=self._device)
        return _split_segments(rollout.observations(indices), masks, memories, sizes)


def _split_segments(observations: Tensor, masks: Tensor, memories: Tensor, sizes: list[int]) -> list[Segment]:
    columns = observations.split(sizes), masks.split(sizes), memories
    # Each part is cloned, because one surviving view would keep the whole tensor's storage alive.
    return [Segment(*(part.clone() for part in parts)) for parts in zip(*columns, strict=True)]


def _packed(segments: Sequence[Segment]) -> Steps:
    observations, _, memories = zip(*segments, strict=True)
    lengths = torch.tensor([len(each) for each in observations])
    present = torch.arange(int(lengths.max())) < lengths[:, None]
    return Steps(torch.cat(observations), present.to(memories[0].device), torch.stack(memories))
