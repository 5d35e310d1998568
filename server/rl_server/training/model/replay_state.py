"""The few numbers that one round of replay hands to the next."""

import torch
from torch import Tensor, nn

_WARM_UP_REUSE = 16
_MAX_WARM_UP = 1 << 20


class ReplayState(nn.Module):
    """It is a torch module so that it is saved and undone with the weights. The training thread owns it."""

    steps: Tensor
    """How many steps have been replayed, counting each use."""
    warm_up: Tensor
    """How many more steps the action critic must replay before the actor may learn from it."""
    has_learned_otherwise: Tensor
    """Whether the actor has ever learned without the action critic."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("warm_up", torch.tensor(0))
        self.register_buffer("has_learned_otherwise", torch.tensor(False))

    def count_learned_otherwise(self, steps: int) -> None:
        """Notes that the actor has learned from this many steps without the action critic."""
        self.has_learned_otherwise.fill_(True)
        self.warm_up.add_(min(_WARM_UP_REUSE * steps, _MAX_WARM_UP)).clamp_(max=_MAX_WARM_UP)

    def count_replayed(self, steps: int) -> None:
        self.steps += steps
        self.warm_up.sub_(steps).clamp_(min=0)
