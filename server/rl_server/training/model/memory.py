"""The layers that give a model memory within an episode: an LSTM, and sliding-window attention.

Each kind maps features [B, T, n] and a state [B, state_size] to outputs [B, T, size] and the state after
T steps. A state of zeros is an empty memory. Running T steps at once gives the same result as running them
one by one, as the client does.
"""

import math

import torch
from torch import Tensor, nn

from rl_server.training.model.bodies import dense

_HEADS = 4


class LSTM(nn.Module):
    """A one-layer LSTM, whose state is the hidden vector and then the cell. The actor's thread owns it.

    It is written out because `torch.nn.LSTM` exports to a slower ONNX graph.
    """

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self.size, self.state_size = size, 2 * size
        self.from_input = dense(features, 4 * size)
        self.from_state = dense(size, 4 * size, bias=False)

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = state.chunk(2, dim=1)
        outputs = []
        for gates in self.from_input(features).unbind(1):
            in_gate, forget_gate, out_gate, candidate = (gates + self.from_state(hidden)).chunk(4, dim=1)
            # A forget-gate bias of 1 makes an untrained cell keep its state, so gradients reach far back.
            cell = torch.sigmoid(forget_gate + 1) * cell + torch.sigmoid(in_gate) * torch.tanh(candidate)
            hidden = torch.sigmoid(out_gate) * torch.tanh(cell)
            outputs.append(hidden)
        return torch.stack(outputs, dim=1), torch.cat([hidden, cell], dim=1)


class Attention(nn.Module):
    """Causal multi-head self-attention over a sliding window. The actor's thread owns it.

    Each step attends to itself and the `window - 1` steps before it, whose tokens are the state. `by_age` is
    a learned relative position bias.
    """

    def __init__(self, features: int, size: int, window: int) -> None:
        super().__init__()
        self.size, self.state_size = size, (window - 1) * (size + 1)
        self._window, self._heads = window, math.gcd(size, _HEADS)
        self.token = dense(features, size)
        self.query, self.key_value, self.mix = dense(size, size), dense(size, 2 * size), dense(size, size)
        self.by_age = nn.Parameter(torch.zeros(self._heads, window))

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        steps, past = features.shape[1], self._window - 1
        new = torch.tanh(self.token(features))
        # A token's last element is 1, which distinguishes it from a position that is still empty.
        marked = torch.cat([new, torch.ones_like(new[..., :1])], dim=2)
        tokens = torch.cat([state.reshape(-1, past, self.size + 1), marked], dim=1)

        def by_head(values: Tensor) -> Tensor:
            return torch.unflatten(values, 2, (self._heads, -1)).transpose(1, 2)

        keys, values = map(by_head, self.key_value(tokens[..., :-1]).chunk(2, dim=2))
        positions = torch.arange(past + steps, device=features.device)
        ages = positions[past:, None] - positions
        visible = (ages >= 0) & (ages <= past) & (tokens[:, None, None, :, -1] > 0.5)
        scores = by_head(self.query(new)) @ keys.transpose(2, 3) / math.sqrt(keys.shape[3])
        scores = (scores + self.by_age[:, ages.clamp(0, past)]).masked_fill(~visible, -1e9)
        attended = (scores.softmax(dim=3) @ values).transpose(1, 2).flatten(2)
        return torch.tanh(self.mix(attended)), tokens[:, steps:].flatten(1)
