"""The server's model for tower.py: attention over the units, a pointer to one of them, and a shared trunk."""

import torch
from torch import nn

WIDTH = 32


class Trunk(nn.Module):
    """Gives a vector for the tower, [batch, WIDTH], and one for each slot, [batch, slots, WIDTH]."""

    def __init__(self, observation_space):
        super().__init__()
        unit_size = observation_space["units"].shape[1]
        self.embed = nn.Sequential(nn.Linear(unit_size, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        self.tower = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.attend = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True)

    def forward(self, observation):
        units = self.embed(observation["units"])
        # The tower's own token is never padding, so even an empty road has something to attend to.
        tokens = torch.cat([self.tower.expand(units.shape[0], -1, -1), units], dim=1)
        padding = nn.functional.pad(observation["present"] == 0, (1, 0))
        tokens = self.attend(tokens, src_key_padding_mask=padding)
        return tokens[:, 0], tokens[:, 1:]


class Actor(nn.Module):
    # Standardising would give each slot a scale of its own, and a unit must look the same in every slot.
    raw_fields = ("units",)

    def __init__(self, trunk):
        super().__init__()
        self.trunk, self.score = trunk, nn.Linear(WIDTH, 1)

    def forward(self, observation):
        """Scores each unit as a target. The server's last layer chooses the stance from the features."""
        tower, units = self.trunk(observation)
        return {"features": tower, "logits": {"target": self.score(units).squeeze(2)}}


class Critic(nn.Module):
    raw_fields = ("units",)

    def __init__(self, trunk, critic_space):
        super().__init__()
        self.trunk = trunk
        self.head = nn.Sequential(nn.Linear(WIDTH + critic_space["coming"].shape[0], 64), nn.Tanh())

    def forward(self, observation):
        tower, _ = self.trunk(observation)
        return self.head(torch.cat([tower, observation["coming"]], dim=1))


def make(observation_space, action_space, critic_space):
    trunk = Trunk(observation_space)
    return Actor(trunk), Critic(trunk, critic_space)
