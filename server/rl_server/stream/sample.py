"""The recent states on which two policies are compared."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from rl_server.learning.model import Actor, Steps
from rl_server.learning.slots import Slots
from rl_server.learning.survey import survey

_SAMPLE_STEPS = 1024
_SAMPLE_FLOATS = 1 << 25
_UNRELATED_STEPS = 4


class Stretch(NamedTuple):
    """Consecutive steps; for a model without memory, any few. On the CPU."""

    observations: Tensor
    masks: Tensor
    memory: Tensor


def draw(slots: Slots, actor: Actor, row_steps: int, earlier: Sequence[Stretch]) -> list[Stretch]:
    """A small batch is topped up from `earlier`. From a few states, the metric would miss most directions."""
    wanted = max(2 * row_steps, min(_SAMPLE_STEPS, _SAMPLE_FLOATS // actor.observation_width))
    if actor.memory_size:
        rows = survey(slots, actor, None, row_steps).rows
        rows = rows.pick(torch.randperm(len(rows.starts)))
        spans = [
            torch.arange(s, s + n) for s, n in zip(rows.starts.tolist(), rows.lengths.tolist(), strict=True)
        ]
        memories = rows.memory.cpu()
    else:
        real = slots.real.nonzero()[:, 0].cpu()
        spans = list(real[torch.randperm(len(real))].split(_UNRELATED_STEPS))
        memories = torch.zeros(len(spans), 0)

    def stretch(where: Tensor, memory: Tensor) -> Stretch:
        masks = slots.masks(where.to(slots.device))
        legal = (
            torch.ones(len(where), actor.family.choices, dtype=torch.bool) if masks is None else masks.cpu()
        )
        return Stretch(slots.observations(where).cpu(), legal, memory.clone())

    sample: list[Stretch] = []
    for each in chain(map(stretch, spans, memories), earlier):
        sample.append(each)
        if (wanted := wanted - len(each.observations)) <= 0:
            break
    return sample


def packed(stretches: Sequence[Stretch]) -> tuple[Steps, Tensor]:
    """The steps and their masks."""
    observations, masks, memories = zip(*stretches, strict=True)
    lengths = torch.tensor([len(each) for each in observations])
    present = torch.arange(int(lengths.max())) < lengths[:, None]
    return Steps(torch.cat(observations), present, torch.stack(memories)), torch.cat(masks)
