"""A strong simple way to stream weights, to compare the real stream with.

It rounds the difference between the learner and its own replica to 8-bit integers. The loop is closed: what
one delta rounds away is part of the next. Sizes are what an ideal entropy coder would need, tensor by tensor.
"""

import torch

Weights = dict[str, torch.Tensor]
_LARGEST, _SCALE_BYTES = 127, 4


class PlainDeltas:
    def __init__(self, first: Weights, coarseness: float = 0.0) -> None:
        """A tensor's step is `coarseness` times the RMS of its change. At 0 it is as fine as 8 bits allow."""
        self.replica = {name: each.clone() for name, each in first.items()}
        self._coarseness = coarseness

    def send(self, before: Weights, after: Weights) -> float:
        """Moves the replica towards `after`, and returns the delta's size in bytes."""
        size = 0.0
        for name, held in self.replica.items():
            residual, change = after[name] - held, (after[name] - before[name]).square().mean().sqrt()
            if change > 0:
                step = max(residual.abs().max() / _LARGEST, self._coarseness * change)
                integers = (residual / step).round()
                held += step * integers
                counts = torch.bincount((integers + _LARGEST).flatten().to(torch.uint8)).double()
                bits = -torch.xlogy(counts, counts / counts.sum()).sum() / torch.tensor(2.0).log()
                size += _SCALE_BYTES + float(bits) / 8
        return size

    def aim(self, own_kl: float, wanted_kl: float) -> None:
        """Changes the coarseness a little, so that over a run this stream leaves the wanted KL."""
        self._coarseness *= 1 + 0.25 * (wanted_kl - own_kl) / max(wanted_kl + own_kl, 1e-12)
