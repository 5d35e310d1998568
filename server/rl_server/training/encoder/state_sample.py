"""The recent states on which two policies are compared.

One batch is a poor guide to the next: a delta that is fitted to it alone is far off on what comes. So only a
third of the sample is renewed at each update.
"""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from rl_server.training.algo.rollout_batch import RolloutBatch, Rows
from rl_server.training.model.actor_critic import Actor, Steps
from rl_server.training.model.bodies import BuiltIn

_SAMPLE_STEPS = 1024
_SAMPLE_FLOATS = 1 << 25
_RENEWED = 1 / 3
_SHORT_STEPS = 4
_COLUMNS = ("steps", "observations", "masks", "memories")
_GROUPS = 8
"""For a model with layers whose sensitivity takes a gradient from each of several groups of states."""


class Stretch(NamedTuple):
    """Consecutive steps; for a model without memory, any few. On the CPU."""

    observations: Tensor
    masks: Tensor
    memory: Tensor


class StateSample(NamedTuple):
    groups: list[Steps]
    masks: Tensor
    """For the steps of all groups, end to end."""

    @classmethod
    def of(cls, stretches: Sequence[Stretch], short_groups: int) -> "StateSample":
        """Short stretches and long ones go in separate groups, since a memory pads a group to its longest."""
        stretches = sorted(stretches, key=lambda each: len(each.observations))
        size, groups = -(-len(stretches) // short_groups), []
        for is_long, alike in groupby(stretches, key=lambda each: len(each.observations) > _SHORT_STEPS):
            same = list(alike)
            groups += [same] if is_long else [same[at : at + size] for at in range(0, len(same), size)]
        return cls([_packed(group) for group in groups], torch.cat([each.masks for each in stretches]))


class StatePool:
    def __init__(self, actor: Actor, row_steps: int) -> None:
        self._choices, self._remembers = actor.distributions.choices, bool(actor.memory_size)
        body = actor.network.body
        self._groups = 1 if isinstance(body, BuiltIn) and not body.convolutions else _GROUPS
        steps = max(_SHORT_STEPS, min(_SAMPLE_STEPS, _SAMPLE_FLOATS // actor.observation_width))
        # Short stretches cover more kinds of state. Long ones show what an error in the memory grows into.
        long = max(2, steps // (4 * row_steps)) if self._remembers else 0
        self._wanted = {_SHORT_STEPS: max(2, (steps - long * row_steps) // _SHORT_STEPS)}
        if long:
            self._wanted[max(row_steps, _SHORT_STEPS + 1)] = long
        self._held: dict[int, list[Stretch]] = {length: [] for length in self._wanted}

    def renew(self, slots: RolloutBatch, rows: Rows) -> tuple[StateSample, StateSample]:
        """Some states of this batch alone, and the whole sample."""
        fresh: list[Stretch] = []
        for length, wanted in self._wanted.items():
            held, renewed = self._held[length], max(1, round(_RENEWED * wanted))
            new = self._draw(slots, rows, length, max(renewed, wanted - len(held)))
            # A new dict, so that a shallow copy of the pool is enough to undo this.
            self._held = self._held | {
                length: (new + [held[at] for at in torch.randperm(len(held))])[:wanted]
            }
            fresh += new[:renewed]
        return StateSample.of(fresh, 1), StateSample.of([*chain(*self._held.values())], self._groups)

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for length, held in self._held.items():
            if held:
                observations, masks, memories = zip(*held, strict=True)
                steps = torch.tensor([len(each) for each in observations])
                columns = steps, torch.cat(observations), torch.cat(masks), torch.stack(memories)
                state |= {f"{length}.{name}": each for name, each in zip(_COLUMNS, columns, strict=True)}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for length in self._held:
            if f"{length}.steps" in state:
                steps, observations, masks, memories = (state[f"{length}.{name}"] for name in _COLUMNS)
                self._held[length] = _stretches(observations, masks, memories, steps.tolist())

    def _draw(self, slots: RolloutBatch, rows: Rows, length: int, count: int) -> list[Stretch]:
        if self._remembers:
            rows = rows.pick(torch.randperm(len(rows.starts))[:count])
            ends = zip(rows.starts.tolist(), rows.lengths.clamp(max=length).tolist(), strict=True)
            spans, memories = [torch.arange(start, start + n) for start, n in ends], rows.memory.cpu()
        else:
            real = slots.is_step.nonzero()[:, 0].cpu()
            spans = list(real[torch.randperm(len(real))][: count * length].split(length))
            memories = torch.zeros(len(spans), 0)
        where, sizes = torch.cat(spans), [len(span) for span in spans]
        masks = slots.masks(where.to(slots.device))
        legal = torch.ones(len(where), self._choices, dtype=torch.bool) if masks is None else masks.cpu()
        return _stretches(slots.observations(where).cpu(), legal, memories, sizes)


def _stretches(observations: Tensor, masks: Tensor, memories: Tensor, sizes: list[int]) -> list[Stretch]:
    columns = observations.split(sizes), masks.split(sizes), memories
    # Copies, or one surviving stretch would keep all the others' numbers alive.
    return [Stretch(*(part.clone() for part in parts)) for parts in zip(*columns, strict=True)]


def _packed(stretches: Sequence[Stretch]) -> Steps:
    observations, _, memories = zip(*stretches, strict=True)
    lengths = torch.tensor([len(each) for each in observations])
    present = torch.arange(int(lengths.max())) < lengths[:, None]
    return Steps(torch.cat(observations), present, torch.stack(memories))
