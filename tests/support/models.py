"""Models and callbacks as users write them."""

import torch
from torch import nn

UPDATES, STATUSES = [], []


def keep_status(name, status):
    STATUSES.append(status)


def note_update(name, status):
    UPDATES.append((name, status["version"]))
    if status["version"] == 2:
        raise RuntimeError("the user's bug")


def three_by_64(observation_space, action_space):
    layers = [nn.Linear(observation_space.shape[0], 64), nn.Linear(64, 64), nn.Linear(64, 64)]
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))


class Elaborate(nn.Module):
    """For `puzzles.mixed`: an embedding, attention, norms, dropout, a tied, a frozen and an unused weight."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.embed, self.project = nn.Embedding(observation_space["b"].n, 64), nn.Linear(1, 64)
        self.block = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
        self.norm, self.gain = nn.BatchNorm1d(128), nn.Parameter(torch.ones(128))
        self.one, self.other, self.frozen, self.unused = (nn.Linear(128, 128) for _ in range(4))
        self.other.weight = self.one.weight
        self.frozen.requires_grad_(False)

    def forward(self, observation):
        tokens = torch.stack([self.embed(observation["b"]), self.project(observation["a"])], dim=1)
        features = self.norm(self.block(tokens).flatten(1)) * self.gain
        return self.frozen(self.other(self.one(features).tanh()).tanh())


class Habits(nn.Module):
    """A layer under two names, weight norm, a causal mask in a buffer, a recurrent layer, and `view`."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.first = nn.Linear(2, 16)
        self.net = nn.Sequential(self.first, nn.ReLU(), nn.utils.weight_norm(nn.Linear(16, 16)))
        self.block = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(2))
        self.gru = nn.GRU(16, 16, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, observation):
        return self.gru(self.block(self.net(observation.view(-1, 2, 2)), self.causal))[0][:, -1]


class Doing(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.layer, self.action, self.calls = nn.Linear(4, 8), action, 0

    def forward(self, observation):
        self.calls += 1
        return self.action(self, self.layer(observation))


def partly_unused(*_):
    model = Doing(lambda _, x: x.tanh())
    model.unused = nn.Linear(2, 2)
    return model


def branching(*_):
    return Doing(lambda _, x: x if x.sum() > 0 else -x)


class Squad(nn.Module):
    """Attends over the units that are there. With none there, it gives NaN."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.embed, self.attend = nn.Linear(4, 16), nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, seen):
        units = self.embed(seen["units"])
        return self.attend(units, units, units, key_padding_mask=seen["empty"].bool())[0][:, 0]


class Lookup(nn.Module):
    """Takes a card's number, 100 to 109, from an integer Box."""

    raw_fields = ("card",)

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.cards = nn.Embedding(10, 16)

    def forward(self, seen):
        return self.cards(seen["card"][:, 0] - 100)


def reader(observation_space, action_space):
    words, slots = observation_space.nvec[0], len(observation_space.nvec)
    return nn.Sequential(nn.Embedding(words, 8), nn.Flatten(), nn.Linear(slots * 8, 32), nn.Tanh())


class Calling(nn.Module):
    """Returns `function(layer(observation))`."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, observation):
        return self.function(self.layer(observation))


def pointer_and_critic(observation_space, action_space, critic_space):
    """For `games.PRIVILEGED`: raw fields, logits for one branch, a shared trunk and a critic's field."""
    trunk = nn.Embedding(5001, 4)

    class Actor(nn.Module):
        raw_fields = True

        def __init__(self):
            super().__init__()
            self.trunk = trunk

        def forward(self, seen):
            units = self.trunk(seen["units"])
            return {"features": units.flatten(1), "logits": [None, units[:, :, 0]]}

    class Critic(Actor):
        def forward(self, seen):
            return torch.cat([self.trunk(seen["units"]).flatten(1), seen["secret"]], dim=1)

    return Actor(), Critic()


def wide_model(observation_space, _):
    return nn.Sequential(
        nn.Linear(observation_space.shape[0], 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh()
    )
